"""The least that any Serve application with a model must do: start Ray, and import torch once."""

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
