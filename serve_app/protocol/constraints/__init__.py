"""What a text must look like: from a request's words to a checked grammar."""
