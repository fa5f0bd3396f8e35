"""LoRA adapters, applied without merging so that each row of a batch can have its own adapter."""
