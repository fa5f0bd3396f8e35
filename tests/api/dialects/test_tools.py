"""Tool calls in chat completions, through the OpenAI SDK and LangChain."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.engines import load_engine
from tests.support.http import LocalEngineClient, serving

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


class Weather(BaseModel):
    """Looks up the weather."""

    place: Place
    celsius: bool


class Tides(BaseModel):
    ports: tuple[Place, Place]


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


SCHEMAS = {
    "weather": Weather.model_json_schema(),
    "tides": Tides.model_json_schema(),
    "clock": {"type": "object", "maxProperties": 0},
}
TOOLS = [tool("weather", SCHEMAS["weather"]), tool("tides", SCHEMAS["tides"]), tool("clock")]


@pytest.fixture
def connection(trained_api, trained_folder):
    return {"base_url": f"{trained_api.url}/v1", "api_key": "none", "model": trained_folder.name}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "function", "function": {"name": "tides"}}, {"tides"}),
        ("required", {"weather", "tides", "clock"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[::2]}},
            {"weather", "clock"},
        ),
    ],
)
def test_a_forced_call_is_valid_and_the_same_whole_or_streamed(connection, choice, names):
    asked = {"model": connection.pop("model"), "messages": ASKED, "seed": 1, "temperature": 50}
    asked |= {"tools": TOOLS, "tool_choice": choice, "n": 8}
    with openai.OpenAI(**connection, max_retries=0) as client:
        whole = client.chat.completions.create(**asked).choices
        chunks = [
            c
            for chunk in client.chat.completions.create(**asked, stream=True)
            for c in chunk.choices
        ]
    for one in whole:
        (call,) = one.message.tool_calls
        assert (one.finish_reason, one.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
        own = [chunk for chunk in chunks if chunk.index == one.index]
        first, *later = pieces = [p for chunk in own for p in chunk.delta.tool_calls or ()]
        assert first.id and first.function.name == call.function.name
        assert not any(piece.id or piece.function.name or piece.index for piece in later)
        assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments
        assert own[-1].finish_reason == "tool_calls"
    assert {one.message.tool_calls[0].function.name for one in whole} == names


def test_a_call_that_is_cut_short_says_so(trained_api):
    body = {"messages": ASKED, "tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 2}
    assert trained_api.ask(CHAT, **body)["choices"][0]["finish_reason"] == "length"


def test_offered_tools_and_hints_change_nothing_for_a_template_that_knows_none(trained_api):
    body = {"messages": ASKED, "temperature": 0, "max_tokens": 6}
    hints = {"reasoning_effort": "low", "verbosity": "low", "prompt_cache_options": {"ttl": "30m"}}
    tools = {"tools": [*TOOLS, {"type": "web_search"}]}
    plain = trained_api.ask(CHAT, **body)["choices"]
    for more in (tools, tools | {"tool_choice": "none"}, tools | {"tool_choice": "auto"}, hints):
        assert trained_api.ask(CHAT, **body, **more)["choices"] == plain


def test_a_history_with_calls_is_read_as_words(trained_api, trained_reference):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"a":1}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    reply = trained_api.ask(CHAT, messages=ASKED + history, max_tokens=1, prompt_logprobs=0)
    prompt = (
        'User: What is the weather in Paris?\nAssistant: {"name": "clock", "arguments": {"a": 1}}\n'
        "User: Result of clock: noon\nAssistant:"
    )
    read = [int(next(iter(scores))) for scores in reply["prompt_logprobs"][1:]]
    assert read == trained_reference.ids(prompt)[1:]


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["function_calling", "json_schema"])
def test_langchains_structured_output(connection, method, responses):
    chat = ChatOpenAI(**connection, use_responses_api=responses, max_retries=0)
    assert isinstance(chat.with_structured_output(Weather, method=method).invoke("Paris?"), Weather)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "names 'x', which is"),
        ({"tool_choice": "any"}, "tool_choice: must be none, auto, required"),
        ({"tools": TOOLS * 2}, "two have the same name"),
        ({"tools": [tool('a"b')]}, "needs a name of letters"),
        (
            {"tools": [tool("a", {"properties": {"b": {"type": "nope"}}})]},
            "tools: at #/properties/b",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools has no function"),
    ],
)
def test_refusals(api, body, words):
    reply = api.post(CHAT, {"messages": ASKED, "tools": TOOLS, "tool_choice": "required"} | body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_huge_tools_are_refused_by_their_size(api):
    many = {f"field_{number}": {"type": "string"} for number in range(100_000)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": many}}}
    reply = api.post(CHAT, {"messages": ASKED, "tools": [tool], "tool_choice": "required"})
    assert reply.status_code == 400 and "the limit is 262144" in reply.text


@pytest.fixture(scope="module")
def hermes_api(tiny_folder, tmp_path_factory):
    template = tmp_path_factory.mktemp("hermes") / "template.jinja"
    template.write_text(
        "{{ tools | tojson }} Call them within <tool_call>.\n"
        "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    )
    engine_client = LocalEngineClient(load_engine(tiny_folder, chat_template=str(template)))
    with serving(engine_client) as api:
        yield api
    engine_client.thread.close()


QUOTING = json.dumps({"name": "clock", "arguments": {"a": '"}}</tool_call>\n</tool_call>\n'}})
PLAIN = json.dumps({"name": "tides", "arguments": {}})


@pytest.mark.parametrize(
    ("begun", "then", "parallel", "calls"),
    [
        (f"<tool_call>\n{QUOTING}\n</tool_call", ">", False, [QUOTING]),
        (f"<tool_call>{QUOTING}</tool_call>", "\n", False, [QUOTING]),
        (f"<tool_call>{QUOTING}</tool_call><tool_call>{PLAIN}</tool_call>", "\n", False, [QUOTING]),
        (
            f"<tool_call>\n{QUOTING}\n</tool_call>\n<tool_call>\n{PLAIN}\n</tool_call>",
            "<|endoftext|>",
            True,
            [QUOTING, PLAIN],
        ),
    ],
    ids=["own lines", "one line", "run together", "parallel"],
)
def test_a_reply_ends_after_one_whole_call_unless_calls_may_be_parallel(
    hermes_api, reference, begun, then, parallel, calls
):
    """The reply is resumed from `begun`, and the model can only go on with the token `then`."""
    body = {"messages": ASKED, "tools": TOOLS, "parallel_tool_calls": parallel}
    fingerprint = hermes_api.ask(CHAT, **body, max_tokens=1)["system_fingerprint"]
    resume = {"system_fingerprint": fingerprint, "token_ids": [reference.ids(begun)]}
    [chunk] = hermes_api.events(
        CHAT,
        **body,
        resume=resume | {"repeat_text": True},
        allowed_token_ids=reference.ids(then),
        max_tokens=len(reference.ids(begun)) + 5,
    )
    [choice] = chunk["choices"]
    functions = [call["function"] for call in choice["delta"]["tool_calls"]]
    assert (choice["finish_reason"], choice["delta"]["content"]) == ("tool_calls", None)
    assert [one | {"arguments": json.loads(one["arguments"])} for one in functions] == [
        json.loads(call) for call in calls
    ]
