"""How good a model is on a user's text, and how far it is from another."""
