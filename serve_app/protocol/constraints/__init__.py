"""Constrained output: from a request's schema, regex, grammar or labels to a checked grammar."""
