"""How a stream is counted, from chunks that OpenAI's own library writes."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, Choice, ChoiceDelta

from serve_app.bench.server import Server, Timing


def timed(deltas, finish_reason):
    choices = [Choice(index=0, delta=ChoiceDelta(**delta)) for delta in deltas]
    choices.append(
        Choice.model_construct(index=0, delta=ChoiceDelta(), finish_reason=finish_reason)
    )
    common = {"id": "1", "created": 0, "model": "m", "object": "chat.completion.chunk"}
    chunks = [ChatCompletionChunk(choices=[choice], **common) for choice in choices]

    async def answer(_):
        events = (chunk.model_dump_json(warnings=False) for chunk in chunks)
        return web.Response(text="".join(f"data: {event}\n\n" for event in events))

    async def ask():
        application, timing = web.Application(), Timing(0)
        application.router.add_post("/v1/chat/completions", answer)
        async with LoopbackServer(application) as other, aiohttp.ClientSession() as session:
            await Server(session, str(other.make_url("/")), {}).send({"messages": []}, timing)
        return timing

    return asyncio.run(ask())


def test_reasoning_and_tool_calls_are_tokens_and_the_role_is_not():
    call = {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"reasoning": "b"}]
    timing = timed([*deltas, {"content": "c"}, call], "tool_calls")
    assert (timing.new_tokens, timing.error) == (4, None)


@pytest.mark.parametrize("reason", ["error", "abort", "content_filter"])
def test_a_reply_that_did_not_end_well_is_an_error(reason):
    assert reason in timed([{"content": "a"}], reason).error
