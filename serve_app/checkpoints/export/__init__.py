"""Writing a checkpoint as a stock Hugging Face GPT-J."""
