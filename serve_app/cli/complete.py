"""`gptj complete`, which prints a model's continuation of a prompt."""

from typing import Annotated, Any

import typer

from serve_app.cli.console import show, standard_input
from serve_app.cli.generating import (
    Model,
    Url,
    generation_options,
    max_tokens_flag,
    model_opener,
    with_default_length,
    with_generation_flags,
)
from serve_app.protocol.options import Options

_DEFAULT_TOKENS = 128


@with_generation_flags()
def complete(
    text: Annotated[
        str, typer.Argument(help="The prompt. With -, standard input without its last line break.")
    ] = "-",
    model: Model = None,
    url: Url = None,
    max_tokens: Annotated[int | None, max_tokens_flag(_DEFAULT_TOKENS)] = None,
    **given: Any,
) -> None:
    """Continue a text, with a model in this process or on a server."""
    options = with_default_length(generation_options(given, max_tokens), _DEFAULT_TOKENS)
    open_model = model_opener(model, url, given)
    prompt = standard_input() if text == "-" else text
    with open_model() as llm:
        for piece in (llm.generate if Options.of(options).ranked else llm.stream)(
            prompt, **options
        ):
            show(piece.text)
        show("\n")
