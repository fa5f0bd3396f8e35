"""Runs and judges one trial, in which requests are sent at a set rate without awaiting replies."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from serve_app.bench.prompts import Body
from serve_app.bench.server import CLIENT_OUT_OF_SOCKETS, Server, Timing

LATENCIES = {"first_token": "first token", "per_token": "each token", "whole": "whole request"}
Limits = dict[str, float]
"""Maps a name in `LATENCIES` to the most seconds allowed for its 95th percentile."""

_MOST_FAILED = 0.01
_MOST_GROWTH = 0.1
_LATE_SECONDS = 0.02
_LATE_SHARE = 0.1
_MOST_CPU = 0.9


@dataclass(frozen=True)
class Trial:
    """The results of sending requests at one rate."""

    rate: float
    requests: int
    errors: dict[str, int]
    latencies: dict[str, dict[str, float]]
    """The mean, p50 and p95 of each latency. A request is timed from when it was due to be sent."""
    answered_per_second: float
    new_tokens_per_second: float
    prompt_tokens: float
    new_tokens: float
    """This and `prompt_tokens` are means over the answered requests."""
    cached_share: float
    outstanding_tokens: float
    """The mean number of tokens still to compute, as gptj-serve's autoscaler would count them."""
    problem: str | None
    """The reason why the server cannot sustain this rate, or None if it can."""
    client_problem: str | None
    """The reason why the client, and not the server, may have limited this trial."""


async def run_trial(
    server: Server, bodies: Iterator[Body], rate: float, count: int, patience: float, limits: Limits
) -> Trial:
    """Send `count` requests at random times, at an average of `rate` a second.

    Requests that are still open `patience` seconds after the last was sent are cancelled.
    """
    seconds = count / rate
    offsets = sorted(random.uniform(0, seconds) for _ in range(count))  # A Poisson process.
    start = time.monotonic()
    cpu_before = time.process_time()
    timings = [Timing(start + offset) for offset in offsets]
    tasks = []
    try:
        for timing in timings:
            body = next(bodies)
            await asyncio.sleep(timing.due - time.monotonic())
            tasks.append(asyncio.create_task(server.send(body, timing)))
        cpu = (time.process_time() - cpu_before) / max(time.monotonic() - start, seconds)
        await asyncio.wait(tasks, timeout=patience)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return judge(timings, start, seconds, limits, cpu)


def latencies_of(answered: Sequence[Timing]) -> dict[str, dict[str, float]]:
    """Return the mean, p50 and p95 of each of the `LATENCIES`."""
    longer = [one for one in answered if one.new_tokens > 1]
    values = {
        "first_token": [one.first_token - one.due for one in answered],
        "per_token": [(one.last_token - one.first_token) / (one.new_tokens - 1) for one in longer],
        "whole": [one.ended - one.due for one in answered],
    }
    return {
        name: {
            "mean": float(np.mean(own)),
            "p50": float(np.percentile(own, 50)),
            "p95": float(np.percentile(own, 95)),
        }
        for name, own in values.items()
        if own
    }


def broken_limit(latencies: dict[str, dict[str, float]], limits: Limits) -> str | None:
    """Describe the first limit that a p95 latency exceeds, or return None."""
    for name, limit in limits.items():
        if name in latencies and latencies[name]["p95"] > limit:
            return f"{LATENCIES[name]} over {limit:g} s"
    return None


def judge(timings: list[Timing], start: float, seconds: float, limits: Limits, cpu: float) -> Trial:
    """Summarise a trial's timings as a `Trial`, and decide whether the server sustained the rate.

    It did not if too many requests failed, a p95 latency broke its limit, or the backlog grew.
    `cpu` is the share of a core that this client used.
    """
    answered = [one for one in timings if one.error is None]
    errors = Counter(one.error for one in timings if one.error)
    latencies = latencies_of(answered)
    problem = broken_limit(latencies, limits)
    if errors.total() > _MOST_FAILED * len(timings):
        problem = f"{errors.total()} failed"
    elif problem is None and _backlog_grows(timings, start, seconds):
        problem = "the backlog grows"
    elapsed = max([seconds, *(one.ended - start for one in answered)])
    prompt_tokens = sum(one.prompt_tokens for one in answered)
    new_tokens = sum(one.new_tokens for one in answered)
    # Until its first token, all of a request's tokens are outstanding. After that, half of its
    # reply is, on average.
    token_seconds = sum(
        (one.prompt_tokens + one.new_tokens) * (one.first_token - one.due)
        + one.new_tokens / 2 * (one.ended - one.first_token)
        for one in answered
    )
    return Trial(
        rate=len(timings) / seconds,
        requests=len(timings),
        errors=dict(errors),
        latencies=latencies,
        answered_per_second=len(answered) / elapsed,
        new_tokens_per_second=new_tokens / elapsed,
        prompt_tokens=prompt_tokens / max(len(answered), 1),
        new_tokens=new_tokens / max(len(answered), 1),
        cached_share=sum(one.cached_tokens for one in answered) / max(prompt_tokens, 1),
        outstanding_tokens=token_seconds / seconds,
        problem=problem,
        client_problem=_client_problem(timings, latencies, cpu),
    )


def _backlog_grows(timings: list[Timing], start: float, seconds: float) -> bool:
    """Return whether both the open requests and their latency grew during the trial.

    A short trial can meet every limit at a rate that a long trial would not. The last quarter is
    compared with the second, by which time the batch has filled. A chance burst adds open requests,
    and a few long replies add latency, so it takes both to show an overload.
    """
    due = np.array([one.due - start for one in timings])
    ended = np.array([one.ended - start for one in timings])
    quarter = seconds / 4

    def open_and_latency(begin: float) -> tuple[float, float]:
        overlap = np.minimum(ended, begin + quarter) - np.maximum(due, begin)
        own = (ended - due)[(begin <= due) & (due < begin + quarter)]
        return overlap.clip(0).sum() / quarter, float(np.median(own)) if len(own) else math.nan

    early_open, early_latency = open_and_latency(quarter)
    late_open, late_latency = open_and_latency(3 * quarter)
    more_open = late_open - early_open > _MOST_GROWTH * len(timings) / 2
    return bool(more_open and late_latency - early_latency > _MOST_GROWTH * seconds / 2)


def _client_problem(
    timings: list[Timing], latencies: dict[str, dict[str, float]], cpu: float
) -> str | None:
    """Describe how this client failed to keep up the rate, or return None."""
    if any(one.error == CLIENT_OUT_OF_SOCKETS for one in timings):
        return "it ran out of sockets; raise `ulimit -n`"
    if cpu > _MOST_CPU:
        return f"it used {cpu:.0%} of a core, and cannot use two"
    lateness = [one.sent - one.due for one in timings if math.isfinite(one.sent)]
    late = float(np.percentile(lateness or [0], 95))
    first_token = latencies.get("first_token", {}).get("p95", math.inf)
    if late > max(_LATE_SECONDS, _LATE_SHARE * first_token):
        return f"it sent one request in twenty {late * 1000:.0f} ms late or more"
    return None
