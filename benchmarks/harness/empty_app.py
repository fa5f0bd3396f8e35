"""The baseline for start time: a Serve application that only starts Ray and imports torch."""

from ray import serve


@serve.deployment
class Empty:
    def __init__(self):
        import torch

        self.version = str(torch.__version__)

    def __call__(self, _):
        return self.version


def app(arguments):
    serve.start(http_options={"host": "127.0.0.1", "port": int(arguments["port"])})
    return Empty.bind()
