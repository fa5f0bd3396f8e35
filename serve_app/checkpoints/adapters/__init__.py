"""What is trained on top of a checkpoint: LoRA and soft prompts."""
