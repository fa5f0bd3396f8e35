"""Writers for `gptj convert`: a GPT-J that transformers loads, or our own quantised folder."""
