"""The `gptj` command. Each subcommand imports torch and Ray only when it runs, so help is quick."""

import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

from serve_app import __version__
from serve_app.errors import GptjError, say

COMMANDS = (
    "serve",
    "status",
    "stop",
    "chat",
    "complete",
    "batch",
    "convert",
    "inspect",
    "eval",
    "bench",
    "tune",
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gptj-serve {__version__}")
        raise typer.Exit


def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build_cli() -> typer.Typer:
    cli = typer.Typer(
        help="Serve, convert and run GPT-J and its fine-tunes.",
        callback=_common_flags,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in COMMANDS:
        cli.command(name)(getattr(import_module(f"{__name__}.{name}"), name))
    return cli


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        build_cli()(prog_name="gptj")
    except GptjError as error:
        say(f"error: {error}")
        sys.exit(1)
