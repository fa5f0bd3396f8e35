"""The calls of the Python interface, as data and as work for an engine.

A `ModelCall` says what was asked, whichever class it was asked of. Beside the engine, a `Plan`
turns it into requests and their outputs into `Answer`s, with one of the `tasks` for each method.
`wire` carries answers from a server to a client.
"""
