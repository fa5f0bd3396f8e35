"""Request bodies: JSON whatever the Content-Type, and the engine's options as their fields."""

import json
from collections.abc import Collection
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
)
from pydantic_core import PydanticCustomError

from serve_app.errors import RequestError
from serve_app.protocol.options import Options
from serve_app.settings.declared import Declared

T = TypeVar("T")
ListOf = Annotated[list[T], Field(fail_fast=True)]

_OPTIONS = Options.model_fields
_LARGEST_WHOLE = 2**64


def expected(words: str) -> WrapValidator:
    """For a union: one message, where pydantic would give one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", "{words}", {"words": words}) from None

    return WrapValidator(validate)


class Body(Declared):
    model_config = ConfigDict(extra="forbid", defer_build=False)
    noun = "a supported field"

    @classmethod
    def refusal(cls, field: str, problem: str) -> RequestError:
        return RequestError(field, problem)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """A null is the default. An unknown field is refused, since it might have mattered."""
        cls.refuse_unknown(given, cls.model_fields)
        return cls(
            **{name: _number(name, given[name]) for name in given if given[name] is not None}
        )

    def options(self, **overrides: Any) -> Options:
        return Options.of({n: v for n, v in vars(self).items() if n in _OPTIONS} | overrides)


B = TypeVar("B", bound=Body)


def with_options(
    body: type[B], *, only: Collection[str] = (), skip: Collection[str] = (), **defaults: Any
) -> type[B]:
    """`body` with a field for each option, which may also be null."""
    added: dict[str, Any] = {
        name: (
            option.rebuild_annotation() | None,
            Field(defaults.get(name, option.default), description=option.description),
        )
        for name, option in _OPTIONS.items()
        if name in (only or _OPTIONS) and name not in skip
    }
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
