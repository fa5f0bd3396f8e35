"""Dataclass fields that carry their own description and bounds."""

import dataclasses
import math
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def described(
    default: Any,
    description: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    secret: bool = False,
) -> Any:
    """A field that `problems` checks. A secret is kept out of `repr` and has no CLI flag."""
    limits = {"minimum": minimum, "above": above, "maximum": maximum}
    return dataclasses.field(
        default=default,
        repr=not secret,
        metadata={"description": description, "secret": secret, **limits},
    )


def problems(instance: Any) -> Iterator[tuple[str, str]]:
    """The name of each field that breaks its type or bounds, with what is wrong."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if not _is_a(value, field.type):
            yield field.name, f"must be {_spell(field.type)}, not {value!r:.60}"
        elif isinstance(value, int | float) and (wanted := _broken_bound(value, field)):
            yield field.name, f"must be {wanted}, not {value!r:.60}"


def _broken_bound(value: float, field: dataclasses.Field[Any]) -> str | None:
    minimum, above, maximum = (field.metadata.get(key) for key in ("minimum", "above", "maximum"))
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if minimum is not None and value < minimum:
        return f"at least {minimum}"
    if above is not None and value <= above:
        return f"more than {above}"
    if maximum is not None and value > maximum:
        return f"at most {maximum}"
    return None


def _is_a(value: object, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_is_a(value, choice) for choice in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(_is_a(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            _is_a(key, arguments[0]) and _is_a(item, arguments[1]) for key, item in value.items()
        )
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def _spell(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(_spell(choice) for choice in arguments if choice is not NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list of {_spell(arguments[0])}"
    if origin is dict:
        return f"a mapping from {_spell(arguments[0])} to {_spell(arguments[1])}"
    return _KINDS[kind]
