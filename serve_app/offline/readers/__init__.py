"""A reader for each format of input."""
