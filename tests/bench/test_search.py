"""The benchmark's reasoning, on a queue whose capacity is known and whose time is simulated."""

import random

import pytest

from serve_app.bench.report import conclusions
from serve_app.bench.search import Findings, _search
from serve_app.bench.server import CLIENT_OUT_OF_SOCKETS, Timing
from serve_app.bench.trial import judge

SECONDS = 120


def queue(rate, capacity=10, lateness=0.0):
    """Prompts are read one at a time, and then 10 tokens come 0.1 s apart."""
    draw = random.Random(0)
    free = 0.0
    timings = []
    for due in sorted(draw.uniform(0, SECONDS) for _ in range(round(rate * SECONDS))):
        free = max(free, due + lateness) + 1 / capacity
        timings.append(Timing(due, due + lateness, free, free + 1, free + 1, 100, 0, 11, None))
    return timings


def searched(limits, first=1.0, max_rate=1000.0, **how):
    findings = Findings(limits=limits)
    for rate in _search(first, max_rate, findings):
        findings.trials.append(judge(queue(rate, **how), 0, SECONDS, limits, cpu=0.1))
    return findings


@pytest.mark.parametrize("first", [0.7, 30])
def test_with_no_limit_it_finds_the_capacity(first):
    assert 8.5 < searched({}, first).best.rate < 11.5


def test_a_burst_that_slows_nothing_is_no_backlog():
    due = [*range(0, 90, 10), *(90 + n / 2 for n in range(60))]
    timings = [Timing(at, at, at + 1, at + 9, at + 9, 100, 0, 11, None) for at in due]
    assert judge(timings, 0, SECONDS, {}, cpu=0.1).problem is None


def test_a_limit_lowers_it_and_the_advice_follows_littles_law():
    findings = searched({"first_token": 0.3})
    best = findings.best
    assert 2 < best.rate < 7 and best.latencies["first_token"]["p95"] <= 0.3
    assert best.latencies["per_token"]["p50"] == pytest.approx(0.1)
    failed = min((one for one in findings.trials if one.problem), key=lambda one: one.rate)
    assert failed.problem == "first token over 0.3 s" and failed.rate <= 1.16 * best.rate
    owed = 111 * best.latencies["first_token"]["mean"] + 5.5
    assert best.outstanding_tokens == pytest.approx(best.rate * owed)
    assert findings.autoscaling()["rate_per_replica"] == pytest.approx(0.7 * best.rate)
    assert "set target_tokens=111," in conclusions(findings)[-1]


def test_a_limit_that_was_never_met_is_not_claimed():
    findings = searched({}, max_rate=3)
    assert findings.autoscaling() is None and "holds at least 3 " in conclusions(findings)[0]
    assert "none of these rates" in conclusions(searched({"whole": 0.5}))[0]


def test_latency_counts_from_when_a_request_was_due_and_a_late_client_is_named():
    findings = searched({}, lateness=0.5)
    assert findings.trials[0].latencies["first_token"]["p50"] == pytest.approx(0.6)
    assert "the client was the limit: it sent" in conclusions(findings)[1]
    assert findings.autoscaling() is None
    assert "95% of a core" in judge(queue(1), 0, SECONDS, {}, cpu=0.95).client_problem
    refused = judge([*queue(1), *[Timing(1, error=CLIENT_OUT_OF_SOCKETS)] * 2], 0, SECONDS, {}, 0)
    assert refused.problem == "2 failed" and "ulimit" in refused.client_problem
