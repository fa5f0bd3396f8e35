"""/v1/responses, held to the OpenAI SDK's own types, and driven by the Agents SDK."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from serve_app.errors import UnavailableError
from tests.support.http import Troubled, serving

pytestmark = pytest.mark.slow

RESPONSES = "/v1/responses"
PROMPT = "Be brief.\n\nUser: What is a cat?\nAssistant:"
ASKED = {"instructions": "Be brief.", "input": "What is a cat?", "temperature": 0}


class Animal(BaseModel):
    kind: Literal["cat", "dog"]


TOOL = {"type": "function", "name": "pet", "parameters": Animal.model_json_schema(), "strict": True}


@pytest.fixture
def client(trained_api):
    with openai.OpenAI(base_url=f"{trained_api.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def events_of(reply):
    """Each is checked against the SDK's type for it."""
    events = []
    for number, event in enumerate(reply.content.decode().removesuffix("\n\n").split("\n\n")):
        name, data = event.split("\n")
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert (name, number) == (f"event: {events[-1].type}", events[-1].sequence_number)
    return events


def test_the_text_is_that_of_transformers_whole_or_streamed(trained_api, trained_reference):
    body = ASKED | {"max_output_tokens": 5, "top_logprobs": 2, "reasoning": {"effort": "low"}}
    whole = Response.model_validate(trained_api.ask(RESPONSES, **body))
    assert whole.output_text == trained_reference.text(PROMPT, 5).strip()
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (
        len(trained_reference.ids(PROMPT)),
        5,
    )
    assert [len(one.top_logprobs) for one in whole.output[0].content[0].logprobs] == [2] * 5
    events = events_of(trained_api.post(RESPONSES, body | {"stream": True}))
    assert [kind.removeprefix("response.") for kind in dict.fromkeys(e.type for e in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]
    deltas = "".join(event.delta for event in events if event.type.endswith("delta"))
    assert deltas == events[-1].response.output_text == whole.output_text


def test_the_sdk_parses_a_format_and_a_call(client, trained_api):
    assert isinstance(client.responses.parse(**ASKED, text_format=Animal).output_parsed, Animal)
    forced = ASKED | {"tools": [TOOL], "tool_choice": {"type": "function", "name": "pet"}}
    with client.responses.stream(**forced, model="trained") as stream:
        deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
        (call,) = stream.get_final_response().output
    assert (call.name, call.status, call.arguments) == ("pet", "completed", "".join(deltas))
    Animal.model_validate_json(call.arguments)
    assert events_of(trained_api.post(RESPONSES, forced | {"stream": True}))[-1].response.output


def test_a_history_of_items_is_the_chats_history(client, trained_api):
    first = client.responses.create(**ASKED, tools=[TOOL], tool_choice="required").output[0]
    said = client.responses.create(**ASKED, max_output_tokens=3)
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        said.output[0].model_dump(),
        first.model_dump(),
        {"type": "function_call_output", "call_id": first.call_id, "output": "purr"},
    ]
    call = {"id": "1", "function": {"name": "pet", "arguments": first.arguments}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": said.output_text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "purr"},
    ]
    reply = client.responses.create(input=items, temperature=0, max_output_tokens=6)
    chat = trained_api.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6)
    assert reply.output_text == chat["choices"][0]["message"]["content"]
    assert reply.usage.input_tokens == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_and_gets_a_typed_answer(trained_api, streamed):
    import agents

    agents.set_tracing_disabled(True)  # It would send its traces to OpenAI.
    fed = []

    @agents.function_tool
    def feed(kind: Literal["cat", "dog"]) -> str:
        fed.append(kind)
        return "It ate."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{trained_api.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                name="keeper",
                model=agents.OpenAIResponsesModel("trained", client),
                model_settings=agents.ModelSettings(tool_choice="required"),
                tools=[feed],
                output_type=Animal,
            )
            if not streamed:
                return await agents.Runner.run(agent, "Feed the cat.")
            result = agents.Runner.run_streamed(agent, "Feed the cat.")
            assert [event async for event in result.stream_events()]
            return result

    assert isinstance(asyncio.run(run()).final_output, Animal) and len(fed) == 1


def test_a_failure_in_a_stream_is_an_error_event_that_the_sdk_raises(api):
    troubled = Troubled(api.engine_client, [UnavailableError("it died")] * 2, after=2)
    body = {"input": "Hi", "stream": True, "max_output_tokens": 2000}
    with (
        serving(troubled) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as sdk,
    ):
        last = events_of(server.post(RESPONSES, body | {"ignore_eos": True}))[-1]
        with pytest.raises(openai.APIError, match="it died"):
            list(sdk.responses.create(**body, extra_body={"ignore_eos": True}))
    assert (last.type, last.code, last.message) == ("error", "unavailable", "it died")


def test_truncation_makes_room(api):
    body = {"input": " a" * 3000, "max_output_tokens": 8, "truncation": "auto"}
    assert api.ask(RESPONSES, **body)["usage"]["input_tokens"] == 2040


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(api):
    def turn(word, count):
        return [
            {"role": "user", "content": f" {word}" * count},
            {"role": "assistant", "content": "Yes"},
        ]

    def answer(items, **more):
        given = {"instructions": "Be brief.", "max_output_tokens": 8, "temperature": 0} | more
        reply = api.ask(RESPONSES, input=items, **given)
        return reply["usage"]["input_tokens"], reply["output"][0]["content"][0]["text"]

    kept = [*turn("c", 900), *turn("d", 900), {"role": "user", "content": "Well?"}]
    assert answer([*turn("a", 900), *turn("b", 900), *kept], truncation="auto") == answer(kept)
    assert answer(kept, truncation="auto") == answer(kept)
    room = 2040 - answer("a")[0]
    assert answer("b" + " a" * 3000, truncation="auto") == answer("a" + " a" * room)
    refused = api.post(RESPONSES, {"instructions": " a" * 3000, "input": "a", "truncation": "auto"})
    assert refused.status_code == 400 and "instructions and tools alone" in refused.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: is not supported"),
        ({"conversation": "conv_1"}, "conversation: is not supported"),
        ({"background": True}, "background: is not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "store: false"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' is"),
        ({"input": [{"type": "function_call"}]}, "input: tool_calls: each needs"),
        ({"input": [7]}, "input: takes messages"),
        ({"input": " a" * 3000}, "input: 3006 prompt tokens"),
        ({"max_output_tokens": 3000}, "max_output_tokens: "),
        ({"text": {"format": {"type": "yaml"}}}, "text: type must be"),
        ({"n": 2}, "n: is not a supported field"),
    ],
)
def test_refusals(api, body, words):
    reply = api.post(RESPONSES, {"input": "Hi"} | body)
    assert reply.status_code == 400 and words in json.loads(reply.text)["error"]["message"]
