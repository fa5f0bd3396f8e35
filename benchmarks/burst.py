"""Plots load, replicas and latency while a burst passes through an autoscaling server.

Each replica has one core. Requests arrive at random, whether or not earlier ones have finished.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path
from statistics import median

import aiohttp
from matplotlib.figure import Figure

from benchmarks.harness.server import PATIENCE, Server, running_server

PHASES = [(20, 0.15), (60, 1.3), (50, 0.15)]
"""Each phase's length in seconds, and its load as a fraction of one replica's capacity."""
PROMPT_TOKENS, NEW_TOKENS = 64, 16
SCALING = {"target_tokens": 1024, "upscale_delay": 2, "downscale_delay": 10}
BIN_SECONDS = 5


async def latency(session: aiohttp.ClientSession, draw: random.Random) -> float:
    prompt, start = draw.choices(range(300, 20000), k=PROMPT_TOKENS), time.monotonic()
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        await reply.read()
    return time.monotonic() - start


def arrival_times(capacity: float, draw: random.Random) -> list[float]:
    times, begin = [], 0
    for seconds, load in PHASES:
        times += [begin + draw.uniform(0, seconds) for _ in range(round(seconds * load * capacity))]
        begin += seconds
    return sorted(times)


async def run_burst(server: Server) -> tuple[float, list[float], list[float], list[int]]:
    """Return one replica's capacity, the arrival times, the latencies and the replica counts."""
    draw, connector = random.Random(0), aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        # Measure capacity with a load just below the target, so that no replica is added.
        together = SCALING["target_tokens"] // (PROMPT_TOKENS + NEW_TOKENS)
        rounds = [
            max(await asyncio.gather(*(latency(session, draw) for _ in range(together))))
            for _ in range(3)
        ]
        capacity = together / median(rounds)
        arrivals = arrival_times(capacity, draw)

        async def request_at(second: float) -> float:
            await asyncio.sleep(second)
            return await latency(session, draw)

        async def replicas_at(second: float) -> int:
            await asyncio.sleep(second)
            return len(await asyncio.to_thread(server.ready_replicas))

        latencies, replicas = await asyncio.gather(
            asyncio.gather(*map(request_at, arrivals)),
            asyncio.gather(*map(replicas_at, range(sum(seconds for seconds, _ in PHASES)))),
        )
    return capacity, arrivals, latencies, replicas


def plot(capacity: float, arrivals: list, latencies: list, replicas: list) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    load, fleet, waits = figure.subplots(3, sharex=True, height_ratios=[3, 2, 3])
    bins = range(0, len(replicas) + 1, BIN_SECONDS)
    load.hist(arrivals, bins, weights=[1 / BIN_SECONDS] * len(arrivals))
    load.axhline(capacity, color="black", linestyle="--", label="one replica, 12 at once")
    load.legend(loc="upper right")
    load.set_ylabel("Requests/s")
    fleet.step(range(len(replicas)), replicas, where="post")
    fleet.set(ylabel="Replicas", yticks=[0, 1, 2], ylim=(0, 2.3))
    waits.plot(arrivals, latencies, ".", markersize=3)
    waits.set(ylabel="Latency, s", xlabel="Seconds", ylim=0)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    arguments = parser.parse_args()
    fleet = {"max_replicas": 2, "cpus_per_replica": 1, "kv_cache_tokens": 8192}
    with running_server(model=arguments.model, **fleet, **SCALING) as server:
        capacity, arrivals, latencies, replicas = asyncio.run(run_burst(server))
    plot(capacity, arrivals, latencies, replicas).savefig(arguments.picture, dpi=100)
    changes = [(n, count) for n, count in enumerate(replicas) if n and count != replicas[n - 1]]
    print(f"One replica serves {capacity:.1f} requests/s. (Second, replicas): {changes}")
    print(
        f"{len(arrivals)} answered: median {median(latencies):.1f} s, most {max(latencies):.1f} s"
    )


if __name__ == "__main__":
    main()
