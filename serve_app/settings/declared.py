"""The base class of settings and options, whose fields serve Python, flags and HTTP alike."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from types import NoneType
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

import pydantic
from pydantic_core import ErrorDetails

from serve_app.errors import GptjError, RequestError, SettingsError

_MOST_NAMED = 100
_NEAR = 0.82
"""The similarity needed for a suggestion: `top_p` is suggested for `topp`, but not for `top_a`."""
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "list_type": "a list",
    "dict_type": "a mapping",
    "greater_than_equal": "at least {ge}",
    "greater_than": "more than {gt}",
    "less_than_equal": "at most {le}",
}


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_tuple(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


Source = Annotated[str, pydantic.BeforeValidator(_path_as_text)]
Texts = Annotated[
    tuple[Source, ...], pydantic.BeforeValidator(as_tuple, json_schema_input_type=str | list[str])
]
"""A tuple of strings. A single string is accepted as a tuple of one."""


def described(default: Any, description: str, **limits: Any) -> Any:
    return pydantic.Field(default, description=description, **limits)


class Declared(pydantic.BaseModel):
    """A frozen, strict pydantic model whose errors are ours, and name the field and its limit."""

    model_config = pydantic.ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )
    noun: ClassVar[str] = "a setting"
    of_a_request: ClassVar[bool] = False

    @classmethod
    def refusal(cls, field: str, problem: str) -> GptjError:
        return (
            RequestError(field, problem)
            if cls.of_a_request
            else SettingsError(f"{field}: {problem}")
        )

    @classmethod
    def refuse_unknown(cls, names: Iterable[str], known: Collection[str]) -> None:
        """Raise if any name is not `known`, and suggest the name that was probably meant."""
        if unknown := [ascii(str(name)[:60])[1:-1] for name in names if name not in known]:
            first, *others = unknown[:_MOST_NAMED]
            problem = f"is not {cls.noun}" + _suggestion(
                first, known, " ({})" if others else "; {}"
            )
            if others:
                named = ", ".join(name + _suggestion(name, known, " ({})") for name in others)
                more = len(unknown) - _MOST_NAMED
                problem += f"; neither {'are' if others[1:] else 'is'} {named}"
                if more > 0:
                    problem += f" and {more} more"
            raise cls.refusal(first, problem)

    @classmethod
    def from_text(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Convert strings to each field's type. What will not convert is left for validation."""
        cls.refuse_unknown(given, cls.model_fields)
        return {name: _read(cls.model_fields[name].annotation, given[name]) for name in given}

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Build an instance from a user's values, in which None means the default."""
        cls.refuse_unknown(given, cls.model_fields)
        return cls(**{name: value for name, value in given.items() if value is not None})

    def but(self, **changes: Any) -> Self:
        """Return a copy with some values changed. The new values are not validated."""
        return self.model_copy(update=changes)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _in_our_words(cls, given: Any, validate: Any) -> Any:
        cls.refuse_unknown(given, cls.model_fields)
        try:
            return validate(given)
        except pydantic.ValidationError as failure:
            first, *others = failure.errors(include_url=False)
        field = first["loc"][0]
        if first["type"] == "missing":
            raise cls.refusal(str(field), "is required")
        # A union gives an error for each of its members.
        errors = [
            first,
            *(e for e in others[:3] if e["loc"][0] == field and e["input"] is first["input"]),
        ]
        wanted = " or ".join(dict.fromkeys(map(_wanted, errors)))
        raise cls.refusal(str(field), f"must be {wanted}, not {first['input']!a:.60}")


def misspelt(name: str, known: Collection[str]) -> str | None:
    """Return the known name that `name` was probably meant to be, or None."""
    letters = sorted(name.lower().replace("_", ""))
    swapped = [other for other in known if sorted(other.replace("_", "")) == letters]
    near = swapped or get_close_matches(name, known, 1, _NEAR)
    return near[0] if near else None


def _suggestion(name: str, known: Collection[str], form: str) -> str:
    meant = misspelt(name, known)
    return form.format(f"did you mean {meant}?") if meant else ""


def _wanted(error: ErrorDetails) -> str:
    """Describe the value that pydantic expected, to follow "must be"."""
    if words := _WANTED.get(error["type"]):
        limits = error.get("ctx", {})
        return words.format_map({key: str(limits[key]).removesuffix(".0") for key in limits})
    return error["msg"].removeprefix("Input should be ")


def _read(kind: Any, value: Any) -> Any:
    kinds = (kind, *get_args(kind))
    if get_origin(kind) is tuple:
        return as_tuple(value)
    if str in kinds or Source in kinds:
        return (
            int(value) if int in kinds and isinstance(value, str) and value.isdecimal() else value
        )
    if not isinstance(value, str | dict):
        return value
    if NoneType in kinds and str(value).lower() in ("none", "null"):
        return None
    with suppress(ValueError):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = json.loads(value)
        return _adapter(kind).validate_python(value)
    return value


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)
