"""How much a running server can take."""
