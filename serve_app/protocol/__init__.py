"""The types that an ingress and an engine share, and input processing. It imports no torch."""
