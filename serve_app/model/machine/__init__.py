"""This machine's memory, GPU and cache folder. Importing the package needs no torch."""
