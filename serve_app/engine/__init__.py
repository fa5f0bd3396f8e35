"""Requests in, events out: continuous batching over a paged KV cache."""
