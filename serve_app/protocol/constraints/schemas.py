"""Corrects or refuses JSON schemas that would not constrain the text as their senders expect."""

from collections.abc import Iterator
from typing import Any

DEFINITIONS = ("$defs", "definitions")
_NAMED_PARTS = ("properties", "patternProperties", *DEFINITIONS)
_LISTED_PARTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_PARTS = ("items", "additionalProperties")
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required"}
_ASSERTIONS = {
    *_OBJECT_KEYWORDS,
    *_LISTED_PARTS,
    "type",
    "enum",
    "const",
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "not",
    "if",
    "then",
    "else",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "items",
    "additionalItems",
    "unevaluatedItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "minProperties",
    "maxProperties",
    "propertyNames",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}
_ANNOTATIONS = {
    *DEFINITIONS,
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$schema",
    "$id",
    "$anchor",
    "$comment",
    "contentEncoding",
    "contentMediaType",
    "nullable",
    "example",  # OpenAPI's.
}
_LARGEST_EXACT = 2**53
WRAPPER_KEYS = ("name", "description", "strict", "schema")
"""The keys of OpenAI's `json_schema` object, which wraps the schema itself."""


def as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a client's JSON schema with two common mistakes corrected.

    OpenAI's `{"name": ..., "schema": ...}` wrapper is removed, and `"type": "object"` is added to a
    schema that has only object keywords. Raises ValueError for a subschema that looks like a
    constraint but allows any value, and for an integer that llguidance would round.
    """
    if isinstance(schema.get("schema"), dict) and schema.keys() <= {*WRAPPER_KEYS}:
        schema = schema["schema"]
    if schema and _ASSERTIONS.isdisjoint(schema):
        raise ValueError(_no_keyword(schema, ""))
    _check_parts(schema, "")
    if schema and schema.keys() & _ASSERTIONS <= _OBJECT_KEYWORDS:
        # With no type, these keywords hold only for objects, and a bare number would be valid.
        return {"type": "object"} | schema
    return schema


def parts(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (relative JSON pointer, subschema) for each of a schema's direct subschemas."""
    found: list[tuple[str, Any]] = []
    for key in (*_SINGLE_PARTS, *_LISTED_PARTS, *_NAMED_PARTS):
        value = schema.get(key)
        if key in _NAMED_PARTS and isinstance(value, dict):
            for name, part in value.items():
                found.append((f"/{key}/{name.replace('~', '~0').replace('/', '~1')}", part))
        elif isinstance(value, list):
            found += [(f"/{key}/{number}", part) for number, part in enumerate(value)]
        else:
            found.append((f"/{key}", value))
    return ((pointer, part) for pointer, part in found if isinstance(part, dict))


def _check_parts(schema: dict[str, Any], place: str) -> None:
    """Raise ValueError for two mistakes in a schema or its subschemas.

    One is a `const` or `enum` integer beyond 2**53. The other is a subschema that has unknown keys
    and no JSON Schema keyword. `place` is the schema's JSON pointer, for the message.

    A subschema with only a title or a description passes: that is the usual way to allow any value.
    """
    for key in ("const", "enum"):
        if (number := _inexact_integer(schema.get(key))) is not None:
            raise ValueError(
                f"at #{place}: the {key} {number!a:.40} is beyond 2**53, and would be rounded; "
                "write it as a string"
            )
    for pointer, part in parts(schema):
        unknown = [key for key in part if key not in _ANNOTATIONS and not key.startswith("x-")]
        if unknown and _ASSERTIONS.isdisjoint(part):
            raise ValueError(_no_keyword(part, place + pointer))
        _check_parts(part, place + pointer)


def _inexact_integer(value: Any) -> int | None:
    """Return the first integer in `value` whose magnitude is above 2**53, or None.

    llguidance reads numbers as doubles, and would round such an integer.
    """
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_inexact_integer, value)), None)
    return value if isinstance(value, int) and abs(value) > _LARGEST_EXACT else None


def _no_keyword(schema: dict[str, Any], place: str) -> str:
    return (
        f"at #{place}: the keys {list(schema)!a:.80} constrain nothing, as none is a keyword of "
        'JSON Schema; write an object as {"type": "object", "properties": {"KEY": {"type": ...}}}'
    )
