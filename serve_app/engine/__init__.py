"""Requests in, outputs out: continuous batching over a paged KV cache."""
