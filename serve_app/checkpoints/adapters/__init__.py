"""Readers of what is trained on top of a checkpoint: LoRA adapters and soft prompts."""
