"""LoRA adapters that are applied beside the weights, each to its own rows of a step."""
