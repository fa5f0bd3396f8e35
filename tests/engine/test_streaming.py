"""When a stream's tokens are sent: by `stream_interval`, and by the engine's `stream_rate`."""

from types import SimpleNamespace

import pytest
import torch

from serve_app.engine import outputs
from tests.support.digest import make_engine
from tests.support.engines import ask, drain


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(outputs, "time", clock)
    return clock


def streaming(rate, requests=1, **options):
    engine = make_engine(60, speculate=0)
    engine.stream_rate = rate
    asked = [
        ask(engine, [1], stream=True, max_tokens=20, ignore_eos=True, **options)
        for _ in range(requests)
    ]
    for request in asked:
        engine.add(request)
    return engine, asked[0]


@pytest.mark.parametrize(
    ("rate", "requests", "options", "sizes"),
    [
        (1000, 1, {}, [1] * 20),
        (1000, 1, {"stream_interval": 6}, [6, 6, 6, 2]),
        (4, 1, {}, [1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1]),
        (4, 2, {}, [1, 4, 4, 4, 4, 3]),
        (4, 2, {"n": 2}, [1, 4, 4, 4, 4, 3]),
        (0.001, 1, {}, [1, 8, 8, 3]),
    ],
)
def test_all_streams_share_the_rate_and_none_waits_over_a_second(
    clock, rate, requests, options, sizes
):
    engine, first = streaming(rate, requests, **options)
    pieces = []
    while engine.busy:
        pieces += [one for one in engine.step() if (one.request_id, one.index) == (first.id, 0)]
        clock.now += 1 / 8
    assert [len(piece.token_ids) for piece in pieces] == sizes


def test_held_tokens_come_before_an_error(clock):
    engine, _ = streaming(0.001)
    pieces = [piece for _ in range(5) for piece in engine.step()]

    def exhausted(*_):
        raise torch.OutOfMemoryError

    engine.runner.run = exhausted
    found = [(len(piece.token_ids), piece.finish_reason) for piece in pieces + drain(engine)]
    assert found == [(1, None), (4, None), (0, "error")]


def test_an_abort_drops_held_tokens(clock):
    engine, request = streaming(0.001)
    assert len([piece for _ in range(5) for piece in engine.step()]) == 1
    engine.abort(request.id)
    clock.now += 2
    assert engine.step() == [] and not engine.busy
