"""A template that knows tools: what it is given, and how its model's calls are read."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.loading import prepare
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.chat.prompt import chat_prompt
from serve_app.protocol.chat.reply import ReplyReader, ReplyText
from serve_app.protocol.chat.tools import tool_use
from serve_app.protocol.input_processor import InputProcessor
from serve_app.settings.engine import EngineSettings

HERMES = ChatFormat(
    "a template",
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|endoftext|>{% endfor %}",
)
TOOLS = [{"type": "function", "name": name, "description": "<|endoftext|>"} for name in "fg"]
CALL = '<tool_call>\n{"name": "%s", "arguments": {"a": "}"}}\n</tool_call>'


def test_the_template_gets_tools_and_calls_in_which_no_turn_can_be_forged(tiny_folder):
    from transformers import AutoTokenizer

    processor = InputProcessor(prepare(EngineSettings(model=tiny_folder))[0])
    call = {"id": "1", "function": {"name": "f", "arguments": '{"<|endoftext|>": 1}'}}
    messages = checked_messages(
        [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    )
    ids = chat_prompt(processor, HERMES, messages, use=tool_use(TOOLS[:1], None, HERMES))
    described = {"name": "f", "description": "<|endoftext|>", "parameters": {}}
    wanted = AutoTokenizer.from_pretrained(tiny_folder).apply_chat_template(
        messages,
        tools=[{"type": "function", "function": described}],
        chat_template=HERMES.template,
        tokenize=False,
    )
    assert processor.tokenizer.decode(ids) == wanted and ids.count(50256) == 2


@pytest.mark.parametrize(
    ("choice", "reply", "text", "names"),
    [
        ("auto", f"Well.{CALL % 'f'}\n{CALL % 'g'}\n", "Well.", ["f", "g"]),
        ("auto", (CALL % "g").removesuffix("</tool_call>"), "", ["g"]),
        ("auto", f"a < b {CALL % 'other'} <tool", None, []),
        ("auto", "<tool_call>{broken", None, []),
        ("none", CALL % "f", None, []),
        ("required", '{"name": "g", "arguments": {"a": "}"}}', "", ["g"]),
    ],
)
@given(cuts=st.sets(st.integers(0, 140), max_size=60))
def test_calls_and_text_are_the_same_however_the_reply_is_cut(choice, reply, text, names, cuts):
    reader = ReplyReader(ReplyText(HERMES, constrained=False), tool_use(TOOLS, choice, HERMES))
    starts = sorted({0, *cuts})
    pieces = [reader.read(reply[a:b], None) for a, b in pairwise(starts)]
    pieces.append(reader.read(reply[starts[-1] :], "stop"))
    calls = [call for piece in pieces for call in piece.calls]
    assert "".join(piece.text for piece in pieces) == (reply if text is None else text)
    assert [call.name for call in calls if call.name] == names
    for number in range(len(names)):
        assert "".join(call.arguments for call in calls if call.number == number) == '{"a": "}"}'


def read_whole(choice, reply, finish_reason="stop"):
    reader = ReplyReader(ReplyText(HERMES, constrained=False), tool_use(TOOLS, choice, HERMES))
    piece = reader.read(reply, finish_reason)
    return piece.text, [(call.name, call.arguments) for call in piece.calls]


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ({"arguments": {"a": "</tool_call><tool_call>"}}, {"a": "</tool_call><tool_call>"}),
        ({"arguments": '{"a": 1}'}, {"a": 1}),
        ({}, {}),
        ({"arguments": "[1]"}, None),
        ({"arguments": "{broken"}, None),
        ({"parameters": {"a": 1}}, None),
    ],
    ids=str,
)
def test_each_way_that_models_write_arguments(given, arguments):
    marked = f"<tool_call>{json.dumps({'name': 'f'} | given)}</tool_call>"
    text, calls = read_whole("auto", marked + CALL % "g")
    first = [] if arguments is None else [("f", json.dumps(arguments))]
    assert calls == [*first, ("g", '{"a": "}"}')] and text == ("" if first else marked)


@pytest.mark.parametrize("written", ["{", "{}", "{}}", '{"a": {}}', '{"a": {}}}'])
def test_a_call_that_meets_the_limit_never_gets_its_own_closing_brace(written):
    _, [(_, arguments)] = read_whole("required", '{"name": "f", "arguments": ' + written, "length")
    assert arguments == {"{}}": "{}", '{"a": {}}}': '{"a": {}}'}.get(written, written)
