"""Request bodies: JSON whatever the Content-Type, and the engine's options as their fields."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
from pydantic_core import PydanticCustomError

from serve_app.errors import RequestError
from serve_app.protocol.options import Options
from serve_app.settings.declared import Declared

T = TypeVar("T")
ListOf = Annotated[list[T], pydantic.Field(fail_fast=True)]

_OPTIONS = Options.model_fields
_LARGEST_WHOLE = 2**64


def expected(words: str) -> pydantic.WrapValidator:
    """For a union: one message, where pydantic would give one for each member."""

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise PydanticCustomError("expected", "{words}", {"words": words}) from None

    return pydantic.WrapValidator(validate)


class Body(Declared):
    model_config = pydantic.ConfigDict(extra="forbid", defer_build=False)
    noun = "a supported field"
    of_a_request = True
    runs_model: ClassVar[bool] = False
    """If so, other servers' fields could change the result, and are honoured or refused."""
    own_names: ClassVar[Mapping[str, str]] = {}
    """Its fields that are options under another name, by the option's."""
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Other servers' fields, each with the value that says what this route does anyway."""

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """The checkpoint's defaults fill in what was left out, ahead of the dialect's own."""
        named = {self.own_names.get(name, name): value for name, value in defaults.items()}
        left_out = type(self).model_fields.keys() - self.model_fields_set
        return self.but(**{name: named[name] for name in left_out & named.keys()})

    def options(self, **overrides: Any) -> Options:
        """What was neither given nor is the dialect's own default is left to the checkpoint."""
        given = {
            name: value
            for name, value in vars(self).items()
            if name in _OPTIONS
            and (name in self.model_fields_set or value != _OPTIONS[name].default)
        }
        return Options.of(given | overrides)


B = TypeVar("B", bound=Body)


def with_options(
    body: type[B], *, only: Collection[str] = (), skip: Collection[str] = (), **defaults: Any
) -> type[B]:
    """`body` with a field for each option, which may also be null."""
    added: dict[str, Any] = {
        name: (
            option.rebuild_annotation() | None,
            pydantic.Field(defaults.get(name, option.default), description=option.description),
        )
        for name, option in _OPTIONS.items()
        if name in (only or _OPTIONS) and name not in skip
    }
    model = pydantic.create_model(body.__name__, __base__=body, __doc__=body.__doc__, **added)
    model.runs_model = True
    return model


def documented_body(*bodies: type[Body]) -> dict[str, Any]:
    """For `openapi_extra`: routes read their own bodies, so FastAPI cannot see the models."""
    schemas = [body.model_json_schema() for body in bodies]
    schema = schemas[0] if len(schemas) == 1 else {"oneOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def json_object(data: bytearray) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("body", "must be a JSON object")
    return with_whole_numbers(parsed)


def with_whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _number(name, value) for name, value in fields.items()}


def _number(name: str, value: Any) -> Any:
    """JSON has one kind of number, so 40.0 is the whole number 40."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and abs(value) > _LARGEST_WHOLE:
        raise RequestError(ascii(name[:60])[1:-1], "is too large a number")
    return value
