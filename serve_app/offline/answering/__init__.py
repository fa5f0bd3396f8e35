"""From a row to the requests that answer it, and from their outputs to its result."""
