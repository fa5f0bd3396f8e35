"""Reads GPT-J weights in each of their layouts as the same fused parts."""

from serve_app.checkpoints.checkpoint import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
