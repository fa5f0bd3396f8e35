"""`gptj tune`: times the kernels' candidate tiles on this GPU, and keeps the fastest."""
