"""Every setting, once. Builder arguments, GPTJ_* variables and CLI flags derive from these."""
