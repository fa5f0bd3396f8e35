"""The HTTP layer, which turns HTTP requests into engine requests and outputs into replies.

A dialect only translates. The middleware in `application.py` handles API keys, limits and errors.
"""
