"""Mixed requests, hang-ups and bad input against two replicas, with three kills.

An answer is right if its tokens and text are those of an undisturbed engine in this process.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from benchmarks.harness.server import PATIENCE, Server, running_server, wait_for
from serve_app import LLM

ROUTE = "/v1/completions"
CASES, CLIENTS, KILLS = 150, 24, 3
KINDS = {"unary": 40, "stream": 40, "hang-up": 10, "bad": 10}
GAUGES = ("kv_blocks_used", "running", "waiting", "prompts_in_flight")
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"n": 2, "top_k": 40},
    {"repetition_penalty": 1.3, "stop": [" and", ".\n"]},
    {"attention_window": 32, "min_p": 0.05},
    {"num_beams": 3},
]
BAD_BODIES = [
    '{"prompt": "cut off',
    '{"prompt": [99999999]}',
    '{"prompt": "\\ud800"}',
    '{"prompt": "x", "max_tokens": 5000}',
    '{"prompt": "x", "temperature": NaN}',
    '{"prompt": "x", "num_beams": 2, "stream": true}',
]


class Case(NamedTuple):
    body: dict
    answer: list[tuple[str, list[int]]]


def make_cases(model: str, draw: random.Random) -> list[Case]:
    llm = LLM(model, dtype="float32", kv_cache_tokens=2048, speculate=0)
    prefixes = [[], [], *(draw.choices(range(300, 20000), k=80) for _ in range(3))]
    cases = []
    for seed in range(CASES):
        prompt = draw.choice(prefixes) + draw.choices(range(300, 20000), k=draw.randint(1, 60))
        options = draw.choice(OPTIONS) | {"seed": seed, "max_tokens": draw.randint(1, 32)}
        answer = [(output.text, output.token_ids) for output in llm.generate(prompt, **options)]
        cases.append(Case({"prompt": prompt, "return_token_ids": True} | options, answer))
    return cases


async def read_answer(reply: aiohttp.ClientResponse, stream: bool) -> list | None:
    """None if it was cut short."""
    pieces = [await reply.text()]
    if stream:
        *pieces, last = [event.removeprefix("data: ") for event in pieces[0].strip().split("\n\n")]
        if last != "[DONE]":
            return None
    texts, tokens = defaultdict(str), defaultdict(list)
    for choice in (choice for piece in pieces for choice in json.loads(piece)["choices"]):
        texts[choice["index"]] += choice["text"]
        tokens[choice["index"]] += choice["token_ids"]
    return [(texts[index], tokens[index]) for index in sorted(texts)]


async def send(session: aiohttp.ClientSession, kind: str, case: Case, luck: float) -> str:
    """What became of one request."""
    if kind == "bad":
        async with session.post(ROUTE, data=BAD_BODIES[int(luck * len(BAD_BODIES))]) as reply:
            return "refused" if reply.status == 400 else "wrong"
    if kind == "hang-up":
        endless = {"prompt": case.body["prompt"], "max_tokens": 1900, "ignore_eos": True}
        with suppress(TimeoutError):
            async with asyncio.timeout(luck):
                async with session.post(ROUTE, json=endless | {"stream": luck > 0.3}) as reply:
                    await reply.read()
        return "hung up"
    stream = kind == "stream" and "num_beams" not in case.body
    async with session.post(ROUTE, json=case.body | {"stream": stream}) as reply:
        answer = await read_answer(reply, stream) if reply.ok else None
    return "lost" if answer is None else "right" if answer == case.answer else "wrong"


async def run_load(server: Server, cases: list[Case], count: int, draw: random.Random) -> Counter:
    kinds = draw.choices(list(KINDS), list(KINDS.values()), k=count)
    plan = enumerate([(kind, draw.choice(cases), draw.random()) for kind in kinds])
    kill_at = {count * n // (KILLS + 1) for n in range(1, KILLS + 1)}
    outcomes = Counter()

    def kill_one() -> None:
        wait_for(server.ready_replicas, "a replica to kill")[0].kill()
        outcomes["kills"] += 1

    async def client(session: aiohttp.ClientSession) -> None:
        for number, request in plan:
            if number in kill_at:
                await asyncio.to_thread(kill_one)
            try:
                outcome = await send(session, *request)
            except (aiohttp.ClientError, TimeoutError):
                outcome = "lost"
            outcomes[outcome] += 1

    async with aiohttp.ClientSession(
        server.url, timeout=aiohttp.ClientTimeout(PATIENCE)
    ) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return outcomes


def held_when_idle(server: Server) -> int:
    """KV blocks and requests that are still held once there is nothing to do."""

    def held() -> int:
        metrics = server.metrics()
        return int(sum(metrics.get(name, 1) for name in GAUGES))

    with suppress(TimeoutError):
        wait_for(lambda: not held(), "an idle server", timeout=30, pause=1)
        return 0
    return held()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    draw = random.Random(0)
    cases = make_cases(arguments.model, draw)
    # A cache this small also makes the replicas preempt.
    settings = {"dtype": "float32", "min_replicas": 2, "max_replicas": 2, "kv_cache_tokens": 2048}
    with running_server(model=arguments.model, **settings) as server:
        start = time.monotonic()
        outcomes = asyncio.run(run_load(server, cases, arguments.requests, draw))
        seconds, leaked = time.monotonic() - start, held_when_idle(server)
        resumes = server.log().count("is resumed")
        server.stop()
        leaked += len(server.processes())
    print(f"{arguments.requests} requests in {seconds:.0f} s: {dict(outcomes)}, {resumes} resumes")
    print(f"lost {outcomes['lost']}, wrong {outcomes['wrong']}, leaked {leaked}")
    raise SystemExit(bool(outcomes["lost"] or outcomes["wrong"] or leaked))


if __name__ == "__main__":
    main()
