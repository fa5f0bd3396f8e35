"""Turns a row into engine requests, and their outputs into the row's result."""
