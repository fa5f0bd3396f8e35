"""The subprocess in which `grammars.py` compiles a constraint, under limits on time and memory.

It reads the constraint as JSON on stdin, and prints its grammar or its fault as JSON.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, grammar_from

from serve_app.protocol.constraints.schemas import DEFINITIONS, parts
from serve_app.protocol.constraints.walks import all_texts, first_fault, later_fault

_STACK_BYTES = 2**20
"""A smaller stack than a replica's threads have, so a grammar that compiles here is safe there."""
_MEMORY_BYTES = 2**31
_LONGEST_FAULT = 400
_MOST_SPELT_OUT = 64
_LARK_RULE = re.compile(r"^\s*[?!]{0,2}\w+(\.-?\d+)?(\[.*\])?\s*:(?!:=)", re.MULTILINE)
_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)


def verdict(kind: Any, text: str, whitespace: str | None) -> dict[str, str]:
    """Compile and test a constraint. Return {"grammar": ...}, or {"fault": ...} with the reason."""
    # llguidance would take a Lark grammar for GBNF unless some line begins with `start:`.
    if kind == "grammar" and _LARK_RULE.search(text) and not _GBNF_RULE.search(text):
        kind = "lark"
    try:
        if kind == "json":
            _spell_out_patterns(schema := json.loads(text))
            grammar = _of_schema(schema, whitespace)
        else:
            grammar = grammar_from(kind, text)
    except ValueError as error:
        return {"fault": str(error)[:_LONGEST_FAULT]}
    fault = first_fault(grammar)
    if fault and kind == "json":
        fault = f"at #{_locate(json.loads(text), json.loads(text), fault)}: {fault}"
    if fault := fault or later_fault(grammar):
        return {"fault": fault[:_LONGEST_FAULT]}
    return {"grammar": grammar}


def _of_schema(schema: Any, whitespace: str | None = None) -> str:
    # If any whitespace is allowed, a base model may write only whitespace.
    style: Any = {"whitespace_pattern": whitespace}
    if whitespace is None:
        style |= {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    exact: Any = {"lenient": False, "coerce_one_of": False}
    return LLMatcher.grammar_from_json_schema(schema, overrides=style | exact)


def _spell_out_patterns(schema: dict[str, Any]) -> None:
    """Expand each `patternProperties` entry that matches few names into `properties`, in place.

    Otherwise llguidance allows a comma even when the pattern has no unused name left to follow it.
    """
    for _, part in parts(schema):
        _spell_out_patterns(part)
    patterns = schema.get("patternProperties")
    properties = schema.get("properties", {})
    if not (isinstance(patterns, dict) and isinstance(properties, dict)):
        return
    for pattern, part in list(patterns.items()):
        keys = _of_schema({"type": "string", "pattern": pattern})
        if (spellings := all_texts(keys, _MOST_SPELT_OUT + len(properties))) is None:
            continue
        for name in dict.fromkeys(map(json.loads, spellings)):
            properties[name] = {"allOf": [properties[name], part]} if name in properties else part
        schema["properties"] = properties
        del patterns[pattern]


def _locate(root: dict[str, Any], schema: dict[str, Any], fault: str) -> str:
    """Return the JSON pointer of the subschema that causes the compile error `fault`.

    That is the innermost subschema that gives the same error when it is compiled alone.
    """
    shared = {key: root[key] for key in DEFINITIONS if key in root}
    for pointer, part in parts(schema):
        own = first_fault(_of_schema(shared | part)).partition("\n")[0]
        if own == fault.partition("\n")[0]:
            return pointer + _locate(root, part, fault)
    return ""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_VIRTUAL, float(sys.argv[1]))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(verdict, *json.load(sys.stdin)).result()))
