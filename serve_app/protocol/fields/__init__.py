"""Request fields from other servers' APIs.

Each is translated into one of our options, dropped if it would change nothing, or refused.
"""
