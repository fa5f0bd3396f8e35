"""The Ray code that the server and batch jobs share: connecting, sizing and loading engines."""
