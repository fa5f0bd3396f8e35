"""Reads GPT-J weights in each of their layouts as the same fused parts."""
