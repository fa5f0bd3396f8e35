"""The API dialects. Each translates one family of clients' requests, replies and errors."""
