"""`gptj bench`: measures the highest request rate that a running server can sustain."""
