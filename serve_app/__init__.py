"""gptj-serve: GPT-J, Pythia and CodeGen on Ray Serve.

The public names are imported on first use, so that `Client` needs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.client import Client
    from serve_app.errors import GptjError, RequestError
    from serve_app.llm import LLM
    from serve_app.serving.application import app

__version__ = "0.2.0"
__all__ = ["LLM", "Client", "GptjError", "RequestError", "app"]

_MODULES = {
    "LLM": "llm",
    "Client": "client",
    "GptjError": "errors",
    "RequestError": "errors",
    "app": "serving.application",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
