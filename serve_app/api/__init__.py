"""The HTTP layer, which turns HTTP requests into engine requests and outputs into replies.

A call is one HTTP request, which may make several engine requests. A dialect is the API of one
family of clients, such as OpenAI's, and it only translates. The middleware in `application.py`
handles API keys, limits and errors.
"""
