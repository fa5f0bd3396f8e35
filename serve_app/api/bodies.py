"""Request bodies: JSON whatever the Content-Type, and the engine's options as their fields."""

import dataclasses
import json
from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
)
from pydantic_core import PydanticCustomError

from serve_app.engine.options import Options
from serve_app.errors import RequestError

T = TypeVar("T")
ListOf = Annotated[list[T], Field(fail_fast=True)]

_OPTIONS = {option.name: option for option in dataclasses.fields(Options)}
_BOUNDS = {"minimum": "minimum", "above": "exclusiveMinimum", "maximum": "maximum"}
_LARGEST_WHOLE = 2**64


def expected(words: str) -> WrapValidator:
    """For a union: one message, where pydantic would give one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", "must be {words}", {"words": words}) from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """A null is the default. An unknown field is refused, since it might have mattered."""
        known = cls.model_fields
        for name in given:
            if name not in known:
                shown = ascii(name[:60])[1:-1]
                hint = "".join(
                    f"; did you mean {near}?" for near in get_close_matches(shown, known, 1)
                )
                raise RequestError(shown, f"is not a supported field{hint}")
        values = {name: _number(name, value) for name, value in given.items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = "is required" if first["type"] == "missing" else first["msg"]
            key, *inside = first["loc"]
            place = f"{inside[0]!r:.60} " if inside else ""
            raise RequestError(str(key), place + problem.replace("Input should", "must")) from None

    def options(self, **overrides: Any) -> Options:
        given = {name: value for name, value in self if name in _OPTIONS} | overrides
        if isinstance(biases := given.get("logit_bias"), dict):
            given["logit_bias"] = {_token_id(key): bias for key, bias in biases.items()}
        return Options.of(given)


B = TypeVar("B", bound=Body)


def with_options(
    body: type[B], *, only: Collection[str] = (), skip: Collection[str] = (), **defaults: Any
) -> type[B]:
    """`body` with a field for each option. `Options` checks the values; these document them."""
    added: dict[str, Any] = {}
    for name in only or _OPTIONS:
        option = _OPTIONS[name]
        kind: Any = option.type
        kind = str | list[str] if kind == tuple[str, ...] else kind
        about = option.metadata
        bounds = {key: about[ours] for ours, key in _BOUNDS.items() if about[ours] is not None}
        default = defaults.get(name, option.default)
        if name not in skip:
            field = Field(default, description=about["description"], json_schema_extra=bounds)
            added[name] = (Annotated[kind | None, SkipValidation], field)
    return create_model(body.__name__, __base__=body, __doc__=body.__doc__, **added)


def documented_body(*bodies: type[Body]) -> dict[str, Any]:
    """For `openapi_extra`: routes read their own bodies, so FastAPI cannot see the models."""
    schemas = [body.model_json_schema() for body in bodies]
    schema = schemas[0] if len(schemas) == 1 else {"oneOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def json_object(data: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("body", "must be a JSON object")
    return parsed


def _number(name: str, value: Any) -> Any:
    """JSON has one kind of number, so 40.0 is the whole number 40."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and abs(value) > _LARGEST_WHOLE:
        raise RequestError(name, "is too large a number")
    return value


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError("logit_bias", f"keys must be token ids, not {key!r:.40}")
    return int(key)
