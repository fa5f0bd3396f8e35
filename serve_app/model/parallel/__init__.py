"""One model over several devices: who holds what, and how the ranks talk. No Ray."""
