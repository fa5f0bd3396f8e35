"""The `gptj` command. Its modules import torch and Ray only when they run, so help is instant."""

import logging
import sys
from importlib import import_module

import typer

from serve_app.errors import GptjError, say

COMMANDS = (
    "serve",
    "status",
    "stop",
    "complete",
    "batch",
    "convert",
    "inspect",
    "eval",
    "bench",
    "tune",
)


def build_cli() -> typer.Typer:
    cli = typer.Typer(
        help="Serve, convert and run GPT-J and its fine-tunes.",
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
