"""What `gptj complete` and `gptj chat` share: their flags, and opening a model or a server."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.flags import Command, with_flags
from serve_app.cluster.process import import_engine
from serve_app.errors import SettingsError
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.options import Options
from serve_app.settings.api import DEFAULT_URL
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_group

if TYPE_CHECKING:
    from serve_app.interface.blocking import BlockingMethods

Model = Annotated[
    str | None,
    typer.Option(help="A hub id, folder, file or URL to run in this process, with no server."),
]
Url = Annotated[
    str | None,
    typer.Option(
        help="The server to ask if there is no --model. The API key is read from GPTJ_API_KEY.",
        show_default=DEFAULT_URL,
    ),
]

_UNUSABLE = ("n", "logprobs", "sgpt_brackets", "tensor_parallel", "pipeline_parallel")


def with_generation_flags(*skip: str) -> Callable[[Command], Command]:
    """Return a decorator that adds flags for the engine settings and the generation options."""
    return with_flags(EngineSettings, Options, skip=(*_UNUSABLE, *skip))


def max_tokens_flag(default: int) -> Any:
    return typer.Option(
        help="The most tokens to generate.",
        show_default=f"{default}, or the end of a constraint",
        rich_help_panel="Generation",
    )


def generation_options(flags: Mapping[str, Any], max_tokens: int | None) -> dict[str, Any]:
    """Return the generation options among the flags, once they have been checked."""
    options = {name: flags[name] for name in flags if name in Options.model_fields}
    options = Options.from_text(options | {"max_tokens": max_tokens})
    Options.of(options)
    return options


def with_default_length(options: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Return the options with `max_tokens` filled in, unless it or a constraint was given."""
    checked = Options.of(options)
    if checked.limits_length or constraint_of(checked):
        return options
    return options | {"max_tokens": max(tokens, checked.min_tokens)}


def model_opener(
    model: str | None, url: str | None, flags: Mapping[str, Any]
) -> Callable[[], "BlockingMethods"]:
    """Check the flags that choose the model, and return a function that loads it or connects.

    The two steps are apart so that a wrong flag is refused before a command waits for its input.
    """
    settings = {name: flags[name] for name in flags if name in EngineSettings.model_fields}
    if model is None:
        if unused := sorted(settings.keys() - Options.model_fields.keys()):
            names = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
            raise SettingsError(f"{names} can only be given with --model: a server has its own")
        from serve_app.client import Client

        client = Client(DEFAULT_URL if url is None else url)
        return lambda: client
    if url is not None:
        raise SettingsError("give --model to run a model here, or --url to ask a server, not both")
    if not model:
        raise SettingsError("model: must not be empty")
    return partial(_load, load_group(EngineSettings, settings | {"model": model}))


def _load(settings: EngineSettings) -> "BlockingMethods":
    import_engine()
    from serve_app.llm import LLM

    return LLM(**settings.model_dump(exclude_unset=True))
