"""Declares every setting once. Builder arguments, GPTJ_* variables and flags derive from these."""
