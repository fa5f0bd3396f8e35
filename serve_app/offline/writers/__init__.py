"""A finished job's files."""
