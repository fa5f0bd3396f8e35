"""Reads a user's file of prompts as rows, for `gptj batch`, `eval`, `bench` and `convert`."""
