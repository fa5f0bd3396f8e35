"""Writers for `gptj convert`: a stock Hugging Face GPT-J, or our quantised folder."""
