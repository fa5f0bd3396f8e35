"""Writes a finished job's output files."""
