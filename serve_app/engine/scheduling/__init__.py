"""Whose tokens go into each step, and which KV blocks hold them. No torch."""
