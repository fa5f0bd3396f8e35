"""Finds checkpoints, and reads each layout of weights into the same fused parts."""
