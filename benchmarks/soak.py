"""A soak test: mixed requests, hang-ups and bad input, while processes are killed and updated.

An answer is right if its tokens and text are those of an undisturbed engine in this process.
"""

import argparse
import asyncio
import json
import math
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.cluster import running_cluster
from benchmarks.harness.private_ray import free_port
from benchmarks.harness.server import PATIENCE, Server, wait_for
from serve_app import LLM

ROUTE = "/v1/completions"
CASES, CLIENTS = 150, 24
MOST_FOR_EACH = 20
TROUBLES = ("replica", "ingress", "replica", "update", "replica")
KINDS = {"unary": 40, "stream": 40, "hang-up": 10, "bad": 10}
GAUGES = ("kv_blocks_used", "running", "waiting", "prompts_in_flight")
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"n": 2, "top_k": 40},
    {"repetition_penalty": 1.3, "stop": [" and", ".\n"]},
    {"attention_window": 32, "min_p": 0.05},
    {"num_beams": 3},
    {"adapter": "one"},
    {"adapter": "two", "temperature": 0},
    {"structured_outputs": {"regex": "( [a-z]{2,8}){3,9}\\."}},
    {"adapter": "one", "structured_outputs": {"choice": ["yes", "no", "it depends"]}},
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


def save_adapters(model: str, folder: Path) -> str:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    for name, rank in (("one", 4), ("two", 8)):
        config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
        tuned.save_pretrained(folder / name)
    return str(folder)


def make_cases(model: str, adapters: str, draw: random.Random) -> list[Case]:
    llm = LLM(model, dtype="float32", kv_cache_tokens=2048, speculate=0, adapters_dir=adapters)
    prefixes = [[], [], *(draw.choices(range(300, 20000), k=80) for _ in range(3))]
    cases = []
    for seed in range(CASES):
        prompt = draw.choice(prefixes) + draw.choices(range(300, 20000), k=draw.randint(1, 60))
        options = draw.choice(OPTIONS) | {"seed": seed, "max_tokens": draw.randint(1, 32)}
        answer = [(output.text, output.token_ids) for output in llm.generate(prompt, **options)]
        body = {"prompt": prompt, "return_token_ids": True, "model": options.pop("adapter", None)}
        cases.append(Case(body | options, answer))
    return cases


def say(what: str) -> None:
    print(time.strftime("%X"), what, file=sys.stderr)


async def read_answer(reply: aiohttp.ClientResponse, stream: bool) -> list | None:
    """Return each choice's text and tokens, or None if the stream was cut short."""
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
    """Send one request, and return its outcome, such as "right", "lost" or "refused"."""
    if kind == "bad":
        async with session.post(ROUTE, data=BAD_BODIES[int(luck * len(BAD_BODIES))]) as reply:
            return "refused" if reply.status == 400 else "wrong status"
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
        if answer is None:
            say(f"Status {reply.status}, ending in {(await reply.text())[-300:]!r}")
    return "lost" if answer is None else "right" if answer == case.answer else "wrong"


async def make_trouble(cause: Callable[[str], None], plan: list, count: int) -> None:
    """Cause each trouble in turn, spread evenly over `count` requests, and then empty the plan."""
    for trouble in (*TROUBLES, None):
        left = len(plan) - math.ceil(count / (len(TROUBLES) + 1))
        if left < 0:
            raise SystemExit("the requests ran out before the troubles did: ask for more")
        while len(plan) > left:
            await asyncio.sleep(0.05)
        if trouble:
            await asyncio.to_thread(cause, trouble)
    plan.clear()


async def run_load(
    server: Server, update: Callable[[], None], cases: list[Case], count: int, draw: random.Random
) -> Counter:
    """Run the clients, and count the outcomes.

    `count` requests are sent between the troubles, and more are sent while the troubles happen.
    """
    kinds = draw.choices(list(KINDS), list(KINDS.values()), k=count * MOST_FOR_EACH)
    plan = [(kind, draw.choice(cases), draw.random()) for kind in kinds]
    outcomes = Counter()
    killing: list[float] = []  # When the ingress was signalled, and when it was gone.

    def cause(trouble: str) -> None:
        if trouble == "update":
            update()
        elif trouble == "ingress":
            killing.append(time.monotonic())
            (victim := server.processes(":Ingress")[0]).kill()
            victim.wait(PATIENCE)
            killing.append(time.monotonic())
        else:
            wait_for(server.replicas, "a replica to kill")[0].kill()
        say(f"Trouble: {trouble}")
        outcomes[f"{trouble} troubles"] += 1

    async def attempt(session: aiohttp.ClientSession, request: tuple) -> str:
        """Send a request, and retry it only if it was in flight when the ingress was killed."""
        sent = time.monotonic()
        try:
            outcome = await send(session, *request)
        except (aiohttp.ClientError, TimeoutError) as error:
            say(f"After {time.monotonic() - sent:.1f} s: {error!r}")
            outcome = "lost"
        under_way = len(killing) == 1 or (killing and sent < killing[1])
        if outcome in ("lost", "wrong status") and under_way:
            outcomes["cut with their ingress, and sent again"] += 1
            return await attempt(session, request)
        return outcome.removesuffix(" status")

    async def client(session: aiohttp.ClientSession) -> None:
        while plan:
            outcomes["sent"] += 1
            outcome = await attempt(session, plan.pop())
            outcomes[outcome] += 1

    async with aiohttp.ClientSession(
        server.url, timeout=aiohttp.ClientTimeout(PATIENCE)
    ) as session:
        clients = [client(session) for _ in range(CLIENTS)]
        await asyncio.gather(make_trouble(cause, plan, count), *clients)
    return outcomes


def held_when_idle(server: Server) -> int:
    """Return the number of KV blocks and requests that the idle server still holds."""

    def held() -> int:
        page = requests.get(f"{server.url}/metrics", timeout=60).text
        found = {family.name: family.samples for family in text_string_to_metric_families(page)}
        return int(sum(sample.value for name in GAUGES for sample in found[f"gptj_{name}"]))

    with suppress(TimeoutError):
        wait_for(lambda: not held(), "an idle server", timeout=30, pause=1)
        return 0
    return held()


def ours(server: Server) -> list:
    return server.processes("ServeReplica") + server.processes("WeightOwner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    draw = random.Random(0)
    # A cache this small also makes the replicas preempt.
    settings = {"dtype": "float32", "min_replicas": 2, "max_replicas": 2, "kv_cache_tokens": 2048}
    with running_cluster("--num-cpus=2") as cluster:
        adapters = save_adapters(arguments.model, Path(cluster.env["HOME"], "adapters"))
        cases, port = make_cases(arguments.model, adapters, draw), free_port()
        settings |= {"model": arguments.model, "adapters_dir": adapters, "ingress_replicas": 2}
        app = ["serve_app:app", f"port={port}", *(f"{k}={v}" for k, v in settings.items())]
        server = cluster.launch(f"http://127.0.0.1:{port}", "serve", "run", *app)
        server.wait_until_ready()

        def update() -> None:
            """Redeploy with a setting that changes the fingerprint but not the answers."""
            cluster.run("serve", "run", "--non-blocking", *app, "speculate=2").check_returncode()

        start = time.monotonic()
        outcomes = asyncio.run(run_load(server, update, cases, arguments.requests, draw))
        seconds, leaked = time.monotonic() - start, held_when_idle(server)
        cluster.run("python", "-c", "from ray import serve; serve.shutdown()").check_returncode()
        with suppress(TimeoutError):
            wait_for(lambda: not ours(server), "our processes to end", timeout=120, pause=1)
        leaked += len(ours(server))
    print(f"{outcomes.pop('sent')} requests in {seconds:.0f} s: {dict(outcomes)}")
    print(f"lost {outcomes['lost']}, wrong {outcomes['wrong']}, leaked {leaked}")
    raise SystemExit(bool(outcomes["lost"] or outcomes["wrong"] or leaked))


if __name__ == "__main__":
    main()
