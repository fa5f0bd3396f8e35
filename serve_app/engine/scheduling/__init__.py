"""Decides which tokens each step computes, and which KV blocks hold them. It imports no torch."""
