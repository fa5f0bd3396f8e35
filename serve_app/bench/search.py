"""Searches for the highest request rate that a server sustains, and suggests autoscaling settings.

A trial sends requests at one rate. The rate "holds" if the latency limits are met, few requests
fail, and the backlog does not grow.
"""

import math
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

from serve_app.bench.prompts import Body
from serve_app.bench.server import Server, Timing
from serve_app.bench.trial import Limits, Trial, broken_limit, latencies_of, run_trial
from serve_app.errors import GptjError, say

_LONE_REQUESTS = 3
_LONE_PATIENCE_SECONDS = 600
_FEWEST_REQUESTS = 30
_MOST_REQUESTS = 300_000
_FEWEST_LATENCIES = 8
"""A trial lasts at least this many times a lone request's latency, so that the batch can fill."""
_CLOSE_ENOUGH = 1.15
_MOST_HALVINGS = 3
_HEADROOM = 0.7
"""The fraction of the highest sustained rate at which the autoscaler should add a replica. It is
below 1 because a replica is slow to start."""


@dataclass(frozen=True)
class Plan:
    """The server to measure, with the request fields, latency limits and rates to use."""

    url: str
    key: str | None = field(repr=False)
    fields: Body
    limits: Limits
    rates: Sequence[float]
    """The rates to try. If there are none, the benchmark searches for the highest."""
    max_rate: float
    seconds: float


@dataclass
class Findings:
    """A benchmark's results so far. `lone` has the latencies of requests sent one at a time."""

    url: str = ""
    model: str | None = None
    limits: Limits = field(default_factory=dict)
    lone: dict[str, dict[str, float]] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    replicas: dict[float, int | None] = field(default_factory=dict)
    """Maps each rate to the number of replicas after its trial, if the server reports that."""

    @property
    def best(self) -> Trial | None:
        """The fastest trial that the server sustained, of those slower than every failed trial."""
        ceiling = min((one.rate for one in self.trials if one.problem), default=math.inf)
        held = (one for one in self.trials if one.rate < ceiling)
        return max(held, key=lambda one: one.rate, default=None)

    def autoscaling(self) -> dict[str, float] | None:
        """Return suggested autoscaling settings, or None if no trial reached the server's limit."""
        best = self.best
        if best is None or not any(one.problem and not one.client_problem for one in self.trials):
            return None
        replicas = self.replicas.get(best.rate) or 1
        near = min(self.trials, key=lambda one: abs(math.log(one.rate / (_HEADROOM * best.rate))))
        tokens = near.outstanding_tokens * _HEADROOM * best.rate / near.rate / replicas
        # With a target below one request's tokens, every request would look like an overload.
        return {
            "target_tokens": math.ceil(max(tokens, best.prompt_tokens + best.new_tokens, 1)),
            "rate_per_replica": _HEADROOM * best.rate / replicas,
            "replicas_measured": replicas,
        }


async def measure(plan: Plan, bodies: Iterator[Body], findings: Findings) -> None:
    """Run the benchmark, adding to `findings` after each trial so that Ctrl-C loses none."""
    with suppress(ValueError, OSError):  # Each open request takes a file descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=_LONE_PATIENCE_SECONDS),
        headers={"Authorization": f"Bearer {plan.key}"} if plan.key else {},
    ) as session:
        server = Server(session, plan.url, dict(plan.fields))
        if model := await server.first_model():
            server.fields.setdefault("model", model)
        findings.url = server.place
        findings.model = server.fields.get("model")
        findings.limits = plan.limits
        findings.lone = await _lone_latencies(server, bodies)
        lone = findings.lone["whole"]["mean"]
        if not plan.rates and broken_limit(findings.lone, plan.limits):
            return
        seconds = max(plan.seconds, _FEWEST_LATENCIES * lone)
        patience = max(seconds, 2 * plan.limits.get("whole", 0))
        rates = iter(plan.rates) if plan.rates else _search(1 / lone, plan.max_rate, findings)
        for rate in rates:
            count = round(min(max(rate * seconds, _FEWEST_REQUESTS), _MOST_REQUESTS))
            say(f"Sending {count} requests, {rate:.3g} a second")
            trial = await run_trial(server, bodies, rate, count, patience, plan.limits)
            findings.trials.append(trial)
            findings.replicas[trial.rate] = await server.replicas()


async def _lone_latencies(server: Server, bodies: Iterator[Body]) -> dict[str, dict[str, float]]:
    """Measure requests sent one at a time. The first warms the server up, and is not counted."""
    timings: list[Timing] = []
    while len(timings) <= _LONE_REQUESTS:
        await server.send(next(bodies), timing := Timing(time.monotonic()))
        if timing.error and "ignore_eos" in timing.error and server.fields.pop("ignore_eos", None):
            say("The server does not take ignore_eos, so replies may be shorter than asked.")
        elif timing.error:
            raise GptjError(timing.error)
        else:
            timings.append(timing)
    return latencies_of(timings[1:])


def _search(first: float, max_rate: float, findings: Findings) -> Iterator[float]:
    """Yield the next rate to try, judging by the last trial in `findings`.

    The rate doubles or halves until one trial has passed and one has failed, and is then bisected.
    """
    rate = min(first, max_rate)
    held = 0.0
    failed = math.inf
    while True:
        yield rate
        trial = findings.trials[-1]
        if trial.problem:
            failed = rate
        else:
            held = rate
        if held >= max_rate or failed <= held * _CLOSE_ENOUGH or (held and trial.client_problem):
            return
        if not held and len(findings.trials) > _MOST_HALVINGS:
            return
        if failed == math.inf:
            rate = min(2 * held, max_rate)
        else:
            rate = math.sqrt(held * failed) if held else failed / 2
