"""Measures a model's perplexity and accuracy, and how far its outputs are from another model's."""
