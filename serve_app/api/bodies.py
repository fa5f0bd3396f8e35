"""The pydantic models of request bodies, and JSON parsing that ignores the Content-Type."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

import pydantic
from pydantic_core import PydanticCustomError

from serve_app.errors import RequestError
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.options import MAX_PROMPTS, Options, whole_if_integral
from serve_app.settings.declared import Declared

T = TypeVar("T")
ListOf = Annotated[list[T], pydantic.Field(fail_fast=True)]

_OPTIONS = Options.model_fields
_LARGEST_WHOLE = 2**64


def expected(words: str) -> pydantic.WrapValidator:
    """Return a validator that reports a failure as "must be `words`".

    It is for unions, where pydantic would give one message for each member.
    """

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise PydanticCustomError("expected", "{words}", {"words": words}) from None

    return pydantic.WrapValidator(validate)


Prompts = Annotated[
    str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
    expected("a string, or a list of strings, of token ids or of lists of token ids"),
]


def prompt_list(field: str, prompts: Prompts, most: int = MAX_PROMPTS) -> list[Prompt]:
    """Return the prompts of a field that holds one or several, or raise if there are too many."""
    if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)):
        return [cast(Prompt, prompts)]
    if not 0 < len(prompts) <= most:
        raise RequestError(field, f"must have 1 to {most} items, not {len(prompts)}")
    return cast(list[Prompt], prompts)


class Body(Declared):
    """The base class of every route's request body."""

    model_config = pydantic.ConfigDict(extra="forbid", defer_build=False)
    noun = "a supported field"
    of_a_request = True
    runs_model: ClassVar[bool] = False
    """True if the route runs the model. Fields from other inference servers' APIs are then
    translated into our options, or refused."""
    own_names: ClassVar[Mapping[str, str]] = {}
    """Maps an option's name to this dialect's name for it."""
    fixed: ClassVar[Mapping[str, tuple[bool, ...]]] = {}
    """Maps a boolean field that the route does not implement, such as `echo`, to the values that
    describe what the route does anyway. Those values are accepted and ignored, and others
    refused."""

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """Return a copy in which the checkpoint's sampling `defaults` fill the omitted fields.

        They take precedence over the dialect's own defaults.
        """
        named = {self.own_names.get(name, name): value for name, value in defaults.items()}
        left_out = type(self).model_fields.keys() - self.model_fields_set
        return self.but(**{name: named[name] for name in left_out & named.keys()})

    def options(self, **overrides: Any) -> Options:
        """Return the engine's `Options` for this body, with `overrides` applied.

        An option is set only if the client sent it or the dialect has its own default for it. The
        others stay unset, so that the checkpoint's defaults can apply.
        """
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
    """Return a subclass of `body` that has a nullable field for each engine option.

    `only` and `skip` select the options, and `defaults` gives the dialect's own defaults.
    """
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
    """Return the `openapi_extra` that describes a route's body as one of `bodies`.

    Routes read their own bodies, so FastAPI cannot find the models in their signatures.
    """
    schemas = [body.model_json_schema() for body in bodies]
    schema = schemas[0] if len(schemas) == 1 else {"oneOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def json_object(data: bytearray) -> dict[str, Any]:
    """Parse a request body, and raise RequestError unless it is a JSON object."""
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
    """Convert values such as 40.0 to int, since JSON has only one kind of number.

    Raises RequestError for a whole number beyond 2**64.
    """
    return {name: _number(name, value) for name, value in fields.items()}


def _number(name: str, value: Any) -> Any:
    value = whole_if_integral(value)
    if type(value) is int and abs(value) > _LARGEST_WHOLE:
        raise RequestError(ascii(name[:60])[1:-1], "is too large a number")
    return value
