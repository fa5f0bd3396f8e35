"""Parses OpenAI's `response_format` and vLLM's `structured_outputs` into a `Constraint`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from serve_app.errors import RequestError
from serve_app.protocol.constraints.schemas import WRAPPER_KEYS, as_meant
from serve_app.protocol.options import Options, check_unicode

MAX_GRAMMAR_CHARACTERS = 131072
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    """A request's constraint before it is compiled. `field` is the option that gave it."""

    field: str
    kind: str
    """The format of `text`, by its name in llguidance's `grammar_from`."""
    text: str
    whitespace: str | None = None


def constraint_of(options: Options) -> Constraint | None:
    """Return the options' constraint, if any. Raise RequestError if it is invalid or too large."""
    given = [
        _from_response_format(options.response_format) if options.response_format else None,
        _from_structured(options.structured_outputs) if options.structured_outputs else None,
    ]
    if all(given):
        raise RequestError("structured_outputs", "cannot be combined with response_format")
    if constraint := given[0] or given[1]:
        if (size := len(constraint.text + (constraint.whitespace or ""))) > MAX_GRAMMAR_CHARACTERS:
            problem = f"has {size} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
            raise RequestError(constraint.field, problem)
        check_unicode(constraint.field, constraint.text + (constraint.whitespace or ""))
    return constraint


def _from_response_format(given: Mapping[str, Any]) -> Constraint | None:
    field = "response_format"
    kind = given.get("type")
    described = given.get("json_schema")
    _refuse_unknown_keys(field, given, ("type", "json_schema", "schema", "value"))
    if kind not in ("text", "json_object", "json_schema"):
        problem = f"type must be text, json_object or json_schema, not {kind!a:.40}"
        raise RequestError(field, problem)
    # llama.cpp's clients send a schema as `schema`, and Hugging Face's as `value`.
    schemas = [given[key] for key in ("schema", "value") if given.get(key)]
    if isinstance(described, dict):
        _refuse_unknown_keys(field, described, WRAPPER_KEYS)
        if described.get("schema") is not None:
            schemas.append(described["schema"])
    elif described is not None or (kind == "json_schema" and not schemas):
        raise RequestError(field, 'json_schema must be an object, like {"schema": {...}}')
    if len(schemas) > 1:
        raise RequestError(field, "must have only one of json_schema, schema and value")
    if kind == "text" and schemas:
        raise RequestError(field, "has a schema, so its type must be json_schema and not text")
    return None if kind == "text" else _schema(field, schemas[0] if schemas else _ANY_OBJECT)


def _from_structured(given: Mapping[str, Any]) -> Constraint:
    field = "structured_outputs"
    whitespace = given.get("whitespace_pattern")
    _refuse_unknown_keys(field, given, (*_KINDS, "whitespace_pattern"))
    if not isinstance(whitespace, str | None):
        raise RequestError(field, "whitespace_pattern must be text")
    chosen = {k: given[k] for k in _KINDS if given.get(k) is not None and given[k] is not False}
    match list(chosen.items()):
        case [("json", schema)]:
            return _schema(field, schema, whitespace)
        case [("json_object", True)]:
            return _schema(field, _ANY_OBJECT, whitespace)
        case [("regex" | "grammar" as kind, str(text))]:
            return Constraint(field, kind, text)
        case [("choice", [*labels])] if labels and all(isinstance(one, str) for one in labels):
            return Constraint(field, "choice", json.dumps(labels, ensure_ascii=False))
        case [(kind, _)]:
            wanted = {"choice": "a list of one or more strings", "json_object": "true"}
            raise RequestError(field, f"{kind} must be {wanted.get(kind, 'text')}")
    raise RequestError(field, f"must have exactly one of {', '.join(_KINDS)}")


def _refuse_unknown_keys(field: str, given: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    """Raise RequestError if `given` has a key that is not in `keys`, unless its value is None."""
    if unknown := [key for key, value in given.items() if key not in keys and value is not None]:
        raise RequestError(field, f"takes {', '.join(keys)}, not {unknown!a:.100}")


def _schema(field: str, schema: Any, whitespace: str | None = None) -> Constraint:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = json.loads(_compact(schema))  # A caller in Python may have given any values.
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(field, f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(field, f"the schema must be an object, not {schema!a:.40}")
    try:
        return Constraint(field, "json", _compact(as_meant(schema)), whitespace)
    except ValueError as error:
        raise RequestError(field, str(error)) from None
    except RecursionError:
        raise RequestError(field, "the schema is nested too deeply") from None


def _compact(schema: Any) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
