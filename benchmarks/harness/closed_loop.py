"""A closed-loop load: each client sends its next request as soon as the last is answered."""

import asyncio
import json
import random
import time
from typing import NamedTuple

import aiohttp

from benchmarks.free_model import FIRST_WORD, VOCABULARY


class Load(NamedTuple):
    clients: int
    prompt: int
    new: int
    stream: bool = False


class Tally(NamedTuple):
    requests: int
    tokens: int
    seconds: float


def run_closed_loop(url: str, load: Load, seconds: float) -> Tally:
    """Start requests for `seconds`, and time them until the last has finished."""
    return asyncio.run(_run(url, load, seconds))


async def _run(url: str, load: Load, seconds: float) -> Tally:
    options = {"max_tokens": load.new, "temperature": 1, "ignore_eos": True}
    if load.stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}

    async def client(session: aiohttp.ClientSession) -> int:
        done = 0
        while time.perf_counter() < start + seconds:
            prompt = random.choices(range(FIRST_WORD, VOCABULARY), k=load.prompt)
            async with session.post("/v1/completions", json=options | {"prompt": prompt}) as reply:
                if (made := await _tokens_in(reply, load.stream)) != load.new:
                    raise RuntimeError(f"{url} gave {made} tokens, not {load.new}")
            done += 1
        return done

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(seconds + 120)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        start = time.perf_counter()
        requests = sum(await asyncio.gather(*(client(session) for _ in range(load.clients))))
        return Tally(requests, requests * load.new, time.perf_counter() - start)


async def _tokens_in(reply: aiohttp.ClientResponse, stream: bool) -> int:
    if not reply.ok:
        raise RuntimeError(f"{reply.status}: {await reply.text()}")
    if not stream:
        return (await reply.json())["usage"]["completion_tokens"]
    pieces = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
    return pieces[-1]["usage"]["completion_tokens"]
