"""Command-line flags made from the fields that declare settings and options."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

Command = Callable[..., Any]


def with_flags(
    *owners: type, only: Collection[str] | None = None, skip: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Add a flag for each field. The command's `**given` receives only those that were used."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*skip, *(parameter.name for parameter in own)}
        flags = {
            field.name: _flag(field, owner)
            for owner in owners
            for field in fields(owner)
            if field.name not in taken
            and (only is None or field.name in only)
            and not field.metadata["secret"]
        }

        @wraps(command)
        def run(**arguments: Any) -> Any:
            unused = {name for name in flags if arguments[name] in (None, [])}
            return command(**{name: arguments[name] for name in arguments.keys() - unused})

        parameters = [*own, *flags.values()]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(field: Field[Any], owner: type) -> inspect.Parameter:
    declared: Any = field.type
    kinds = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    kind, *others = (kind for kind in kinds if kind is not NoneType)
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    if get_origin(kind) is tuple:
        kind = list[str]
    elif others or kind not in (bool, int, float):
        kind = str
    name = field.name.replace("_", "-")
    group = owner.__name__.removesuffix("Settings").replace("Api", "API")
    option = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=field.metadata["description"],
        metavar=choices,
        show_default=False if field.default in (None, ()) else str(field.default),
        rich_help_panel="Generation" if group == "Options" else group,
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
