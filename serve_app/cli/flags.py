"""Makes command-line flags from the pydantic fields of settings and request options."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from serve_app.settings.declared import Declared

Command = Callable[..., Any]


def with_flags(*owners: type[Declared], skip: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each field of `owners`.

    The command's `**given` receives only the flags that the user passed.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*skip, *(parameter.name for parameter in own)}
        flags = {
            name: _flag(name, field, owner)
            for owner in owners
            for name, field in owner.model_fields.items()
            if name not in taken and field.repr  # Secrets get no flag: `ps` would show it.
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


def _flag(name: str, field: FieldInfo, owner: type) -> inspect.Parameter:
    """Return the parameter from which typer makes a field's flag. It defaults to None."""
    declared: Any = field.annotation
    kinds = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    kind, *others = (kind for kind in kinds if kind is not NoneType)
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    if get_origin(kind) is tuple:
        kind = list[str]
    elif others or kind not in (bool, int, float):
        kind = str
    dashed = name.replace("_", "-")
    group = owner.__name__.removesuffix("Settings").replace("Api", "API")
    option = typer.Option(
        f"--{dashed}/--no-{dashed}" if kind is bool else f"--{dashed}",
        help=field.description,
        metavar=choices,
        show_default=False if field.default in (None, ()) else str(field.default),
        rich_help_panel="Generation" if group == "Options" else group,
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
