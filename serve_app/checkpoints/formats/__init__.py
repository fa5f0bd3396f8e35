"""Readers of single files: JSON, safetensors, pickles, NumPy arrays and ggml."""
