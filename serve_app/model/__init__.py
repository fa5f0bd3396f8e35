"""Tensors in, logits out: the forward pass, its back ends and KV storage."""
