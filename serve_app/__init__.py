"""gptj-serve: GPT-J, Pythia and CodeGen on Ray Serve.

The public names are imported on first use, so that `Client` needs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.client import AsyncClient, Client
    from serve_app.errors import GptjError, RequestError
    from serve_app.llm import LLM, AsyncLLM
    from serve_app.protocol.calls.types import Completion, ToolCall
    from serve_app.protocol.internals import Lens
    from serve_app.protocol.pooling import Classification
    from serve_app.protocol.scoring import Score
    from serve_app.serving.application import app
    from serve_app.serving.composition import deployment

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "Classification",
    "Client",
    "Completion",
    "GptjError",
    "Lens",
    "RequestError",
    "Score",
    "ToolCall",
    "app",
    "deployment",
]

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "llm",
    "Client": "client",
    "AsyncClient": "client",
    "Completion": "protocol.calls.types",
    "ToolCall": "protocol.calls.types",
    "Score": "protocol.scoring",
    "Classification": "protocol.pooling",
    "Lens": "protocol.internals",
    "GptjError": "errors",
    "RequestError": "errors",
    "app": "serving.application",
    "deployment": "serving.composition",
}
"""Maps each public name to the module that defines it."""


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
