"""`gptj tune`: times the kernels' candidate tiles on this card, and keeps those that win."""
