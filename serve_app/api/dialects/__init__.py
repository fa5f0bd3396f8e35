"""Each module here has a `DIALECT`: its routes, error shape and stream framing."""
