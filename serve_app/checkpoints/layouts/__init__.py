"""One reader for each way that GPT-J weights are stored."""
