"""A bad, unsupported or ruinous constraint is refused before any engine sees it."""

import select
import socket

import pytest

from serve_app.errors import RequestError
from serve_app.protocol.constraints import grammars
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.options import Options


def refusal(**options):
    with pytest.raises(RequestError) as caught:
        grammars.Grammars().compile(constraint_of(Options(**options)))
    assert caught.value.field in options
    return caught.value.problem


def inside(part):
    return {"json": {"properties": {"ok": {"type": "string"}, "a/b": {"items": part}}}}


CHAIN = "start: a0\n" + "".join(f'a{n}: a{n + 1} "a"\n' for n in range(4000)) + 'a4000: "b"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "words"),
    [
        (inside({"uniqueItems": True}), "at #/properties/a~1b/items: Unimplemented keys"),
        (inside({"anyOf": [{}, {"type": "strng"}]}), "at #/properties/a~1b/items/anyOf/1: Invalid"),
        (inside({"pattern": "a("}), "at #/properties/a~1b/items: "),
        (inside({"$ref": "#/$defs/none"}), "at #/properties/a~1b/items: "),
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"not": {}}}}}, "at #/$defs/a: "),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "at #: Unimplemented"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": '{"type": '}, "line 1 column 10"),
        ({"json": []}, "must be an object"),
        ({"json": {"const": "\ud800"}}, "lone surrogate"),
        ({"regex": "a(b"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a" * 200_000}, "the limit is 131072"),
        ({"grammar": "root ::= other"}, "'other' not found"),
        ({"grammar": 'root ::= "a'}, "line 1"),
        ({"grammar": 'start: start "a"'}, "no text matches it"),
        ({"grammar": 'start: a\na[stop="x"]: /.*/'}, "rollback"),
        ({"grammar": CHAIN}, "too deeply nested"),
        ({"json": {"items": {"enum": [1, [2**53 + 1]]}}}, "#/items: the enum 9007199254740993"),
        ({"choice": []}, "one or more strings"),
        ({"choice": ["a"], "regex": "a"}, "exactly one of"),
        ({"structural_tag": "a"}, "structural_tag"),
    ],
)
def test_a_refusal_says_what_and_where(given, words):
    assert words in refusal(structured_outputs=given)


def test_response_format():
    assert constraint_of(Options(response_format={"type": "text"})) is None
    assert "'xml'" in refusal(response_format={"type": "xml"})
    assert "must be an object" in refusal(response_format={"type": "json_schema"})
    both = {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}
    assert "cannot be combined" in refusal(**both)


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for target in (address, (tmp_path / "schema.json").as_uri()):
            assert "does not fetch" in refusal(structured_outputs=inside({"$ref": target}))
        assert select.select([server], [], [], 0)[0] == []


def test_compiling_has_a_limit_of_time(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 1e-6)
    labels = [f"label {n}" for n in range(9000)]
    assert "to compile; simplify" in refusal(structured_outputs={"regex": "|".join(labels)})


def test_verdicts_are_remembered():
    checker = grammars.Grammars()
    good, bad = (constraint_of(Options(structured_outputs={"regex": text})) for text in ("a", "("))
    assert checker.cached(good) is checker.cached(bad) is None
    assert checker.compile(good) == checker.cached(good)
    for ask in (checker.compile, checker.cached):
        with pytest.raises(RequestError, match="unclosed"):
            ask(bad)
