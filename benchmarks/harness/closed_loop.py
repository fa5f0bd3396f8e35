"""A closed-loop load: each client sends its next request as soon as the last is answered."""

import asyncio
import json
import random
import time
from collections.abc import Callable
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
    """Send a load to /v1/completions for `seconds`, and time it until the last reply."""
    return asyncio.run(_over_http(url, load, seconds))


async def run_through(client, load: Load, seconds: float) -> Tally:
    """Do the same as `run_closed_loop` through an `AsyncClient`."""

    async def ask(prompt: list[int], options: dict) -> int:
        if load.stream:
            return sum([len(piece.token_ids) async for piece in client.stream(prompt, **options)])
        return len((await client.generate(prompt, **options))[0].token_ids)

    return await _loop(ask, load, seconds)


async def _over_http(url: str, load: Load, seconds: float) -> Tally:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if load.stream else {}

    async def ask(prompt: list[int], options: dict) -> int:
        body = options | streaming | {"prompt": prompt}
        async with session.post("/v1/completions", json=body) as reply:
            return await _tokens_in(reply, load.stream)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(seconds + 120)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        return await _loop(ask, load, seconds)


async def _loop(ask: Callable, load: Load, seconds: float) -> Tally:
    """Run the clients. `ask` sends one prompt, and returns how many tokens came back."""
    options = {"max_tokens": load.new, "temperature": 1, "ignore_eos": True}

    async def client() -> int:
        done = 0
        while time.perf_counter() < start + seconds:
            prompt = random.choices(range(FIRST_WORD, VOCABULARY), k=load.prompt)
            if (made := await ask(prompt, options)) != load.new:
                raise RuntimeError(f"the server gave {made} tokens, not {load.new}")
            done += 1
        return done

    start = time.perf_counter()
    requests = sum(await asyncio.gather(*(client() for _ in range(load.clients))))
    return Tally(requests, requests * load.new, time.perf_counter() - start)


async def _tokens_in(reply: aiohttp.ClientResponse, stream: bool) -> int:
    if not reply.ok:
        raise RuntimeError(f"{reply.status}: {await reply.text()}")
    if not stream:
        return (await reply.json())["usage"]["completion_tokens"]
    pieces = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
    return pieces[-1]["usage"]["completion_tokens"]
