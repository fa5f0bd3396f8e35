"""The launcher: the `serve run` or `gptj serve` process that deploys and watches the server."""
