"""Sends a workload to any OpenAI-style server, all at once, and times the streams."""

import asyncio
import json
import time

import aiohttp

from benchmarks.workloads import Ask, Timing

PATIENCE = 3600


def run_over_http(url: str, asks: list[Ask]) -> Timing:
    timing = asyncio.run(_send_all(url, asks))
    if timing.tokens != (wanted := [new for _, new in asks]):
        raise RuntimeError(f"{url} gave {timing.tokens} tokens, not {wanted}")
    return timing


async def _send_all(url: str, asks: list[Ask]) -> Timing:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        start = time.perf_counter()
        return Timing(await asyncio.gather(*(_stream(session, ask, start) for ask in asks)))


async def _stream(
    session: aiohttp.ClientSession, ask: Ask, start: float
) -> list[tuple[float, int]]:
    body = {
        "prompt": ask[0],
        "max_tokens": ask[1],
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    pieces = []
    async with session.post("/v1/completions", json=body) as response:
        if not response.ok:
            raise RuntimeError(f"{response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                choices = json.loads(line.removeprefix(b"data: ")).get("choices", [])
                if count := sum(len(choice.get("token_ids") or ()) for choice in choices):
                    pieces.append((time.perf_counter() - start, count))
    return pieces
