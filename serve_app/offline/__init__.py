"""`gptj batch`: answers a file of prompts and writes a file of results, with no server."""
