"""Sends a workload to a server, all at once, and times the streams."""

import asyncio
import json
import time

import aiohttp

from benchmarks.workloads import Ask, Timing

PATIENCE = 3600


def run_over_http(url: str, asks: list[Ask], llama_cpp: bool = False, **options) -> Timing:
    """Send the requests and time their tokens.

    With `llama_cpp`, use its route that counts tokens.
    """
    timing = asyncio.run(_send_all(url, asks, llama_cpp, options))
    if timing.tokens != (wanted := [new for _, new in asks]):
        raise RuntimeError(f"{url} gave {timing.tokens} tokens, not {wanted}")
    return timing


async def _send_all(url: str, asks: list[Ask], llama_cpp: bool, options: dict) -> Timing:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        start = time.perf_counter()
        return Timing(
            await asyncio.gather(
                *(_stream(session, ask, start, llama_cpp, options) for ask in asks)
            )
        )


async def _stream(
    session: aiohttp.ClientSession, ask: Ask, start: float, llama_cpp: bool, options: dict
) -> list[tuple[float, int]]:
    body = {
        "prompt": ask[0],
        "max_tokens": ask[1],
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    } | options
    pieces, route = [], "/completion" if llama_cpp else "/v1/completions"
    async with session.post(route, json=body) as response:
        if not response.ok:
            raise RuntimeError(f"{response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith((b"data: {", b"{")):  # A whole reply is one line.
                event = json.loads(line.removeprefix(b"data: "))
                count = sum(len(own.get("token_ids") or ()) for own in event.get("choices", []))
                if llama_cpp:
                    count = event["tokens_predicted"] - sum(earlier for _, earlier in pieces)
                if count:
                    pieces.append((time.perf_counter() - start, count))
    return pieces
