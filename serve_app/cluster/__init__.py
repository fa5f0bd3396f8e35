"""Ray, for the server and the batch job alike: connecting, sizing, and loading engines."""
