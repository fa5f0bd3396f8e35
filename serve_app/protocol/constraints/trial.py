"""The program that `grammars` runs: a constraint in, and its grammar or its fault out."""

import json
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

_STACK_BYTES = 2**20
"""Less than a replica's threads have, so that what compiles here cannot overflow theirs."""
_MEMORY_BYTES = 2**31
_LONGEST_FAULT = 400
_DEFINITIONS = ("$defs", "definitions")
_NAMED_PARTS = ("properties", "patternProperties", *_DEFINITIONS)
_LISTED_PARTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_PARTS = ("items", "additionalProperties")


def verdict(kind: Any, text: str, whitespace: str | None) -> dict[str, str]:
    try:
        grammar = _of_schema(text, whitespace) if kind == "json" else grammar_from(kind, text)
    except ValueError as error:
        return {"fault": str(error)[:_LONGEST_FAULT]}
    if not (fault := _fault(grammar)):
        return {"grammar": grammar}
    place = ""
    if kind == "json":
        place = f"at #{_locate(json.loads(text), json.loads(text), fault)}: "
    return {"fault": (place + fault)[:_LONGEST_FAULT]}


def _of_schema(schema: Any, whitespace: str | None = None) -> str:
    # Given free whitespace, a base model may write nothing else.
    style: Any = {"whitespace_pattern": whitespace}
    if whitespace is None:
        style |= {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    exact: Any = {"lenient": False, "coerce_one_of": False}
    return LLMatcher.grammar_from_json_schema(schema, overrides=style | exact)


def _fault(grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    # Beams and drafts take tokens back, which some of Lark's extensions cannot do.
    first = matcher.compute_logit_bias().find(200, 0, 255)
    if first >= 0 and matcher.consume_token(first):
        matcher.rollback(1)
    fault = matcher.get_error().partition("<non-verbose")[0].strip()
    return "no text matches it" if "NoExtension" in fault else fault


def _locate(root: dict[str, Any], schema: dict[str, Any], fault: str) -> str:
    """The JSON pointer of the innermost part that has the same fault by itself."""
    shared = {key: root[key] for key in _DEFINITIONS if key in root}
    for pointer, part in _parts(schema):
        if isinstance(part, dict):
            own = _fault(_of_schema(shared | part)).partition("\n")[0]
            if own == fault.partition("\n")[0]:
                return pointer + _locate(root, part, fault)
    return ""


def _parts(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key in (*_SINGLE_PARTS, *_LISTED_PARTS, *_NAMED_PARTS):
        value = schema.get(key)
        if key in _NAMED_PARTS and isinstance(value, dict):
            for name, part in value.items():
                yield f"/{key}/{name.replace('~', '~0').replace('/', '~1')}", part
        elif isinstance(value, list):
            yield from ((f"/{key}/{number}", part) for number, part in enumerate(value))
        else:
            yield f"/{key}", value


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_VIRTUAL, float(sys.argv[1]))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(verdict, *json.load(sys.stdin)).result()))
