"""The engine thread, with a real engine and no Ray."""

import asyncio
import threading
import time
from contextlib import aclosing, nullcontext
from types import SimpleNamespace

import pytest

from serve_app import LLM
from serve_app.engine import thread
from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError, UnavailableError
from serve_app.protocol.messages import merge_events
from serve_app.protocol.options import Options
from tests.support.engines import ask, load_engine


@pytest.fixture
def engine(tiny_folder):
    return LLM(tiny_folder, dtype="float32", kv_cache_tokens=1024, speculate=0)._engine


@pytest.fixture
def runner(engine):
    runner = EngineThread(lambda: engine, stream_rate=1e-3)
    yield runner
    until_idle(runner)
    runner.close()


def until_idle(runner):
    deadline = time.monotonic() + 60
    while runner.engine.busy or runner.stats.running:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def request(engine, **options):
    options = Options(ignore_eos=True, seed=4, **options)
    return engine.intake.request("Hello there", options, stream=True)


async def batches_of(runner, requests, stop_after=None):
    batches = []
    async with aclosing(runner.run(requests)) as results:
        async for batch in results:
            batches.append(batch)
            if len(batches) == stop_after:
                break
    return batches


def whole(batches):
    events = merge_events(event for batch in batches for event in batch)
    return {(event.request_id, event.index): (event.text, event.token_ids) for event in events}


def test_a_low_stream_rate_joins_the_tokens_between_the_first_and_the_last(engine, runner):
    accepted, *batches = asyncio.run(batches_of(runner, [request(engine, max_tokens=40)]))
    sizes = [len(event.token_ids) for batch in batches for event in batch]
    assert (accepted, sizes[0], sum(sizes)) == ([], 1, 40) and len(sizes) < 20


def test_leaving_early_frees_the_engine(engine, runner):
    before = engine.stats().generated_tokens
    asyncio.run(batches_of(runner, [request(engine, max_tokens=500, n=2)], stop_after=2))
    until_idle(runner)
    assert engine.stats().kv_blocks_used == 0
    assert engine.stats().generated_tokens - before < 1000


@pytest.mark.parametrize(
    ("prefix_lm", "layers_go_on", "stalls"),
    [(False, False, True), (False, True, False), (True, False, False)],
)
def test_a_step_is_a_stall_only_if_no_layer_ends_in_time(
    tiny_folder, monkeypatch, prefix_lm, layers_go_on, stalls
):
    engine = load_engine(tiny_folder, max_step_tokens=16)
    clock, entered, go_on = [0.0], threading.Event(), threading.Event()
    monkeypatch.setattr(thread, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    run = engine.executor.run
    engine.executor.run = lambda *step: entered.set() or (go_on.wait(60) and run(*step))
    runner = EngineThread(lambda: engine, stall_timeout=10)

    async def watch():
        runner.submit(runner.open(), [ask(engine, [1] * 160, prefix_lm=prefix_lm)])
        assert entered.wait(60)
        for _ in range(9):
            runner.check()
            clock[0] += 9
            engine.executor.model.layers_run += layers_go_on

    with pytest.raises(UnavailableError, match="stalled") if stalls else nullcontext():
        try:
            asyncio.run(watch())
        finally:
            runner.close()
            go_on.set()


def test_one_request_that_cannot_fit_refuses_its_whole_call(engine, runner):
    steps = engine.stats().steps
    with pytest.raises(RequestError, match="KV cache"):
        asyncio.run(batches_of(runner, [request(engine), request(engine, max_tokens=2000)]))
    assert engine.stats().steps == steps


def test_a_request_sent_again_replaces_its_first_try(engine, runner):
    async def twice(requests):
        first = runner.run(requests)
        await anext(first)
        second = await batches_of(runner, requests)
        with pytest.raises(UnavailableError, match="sent again"):
            async for _ in first:
                pass
        return second

    [(_, tokens)] = whole(asyncio.run(twice([request(engine, max_tokens=100)]))).values()
    assert len(tokens) == 100


def test_the_engine_is_built_on_the_thread_that_steps_it(engine, monkeypatch):
    threads, step = set(), engine.step
    monkeypatch.setattr(engine, "step", lambda: threads.add(threading.current_thread()) or step())
    runner = EngineThread(lambda: threads.add(threading.current_thread()) or engine)
    asyncio.run(batches_of(runner, [request(engine, max_tokens=2)]))
    runner.close()
    assert [thread.name for thread in threads] == ["engine"]


def test_no_step_begins_once_the_thread_is_closed(engine, monkeypatch):
    threads, add = [], engine.add
    runner = EngineThread(lambda: threads.append(threading.current_thread()) or engine)
    monkeypatch.setattr(engine, "add", lambda request: add(request) or runner.close())
    with pytest.raises(UnavailableError, match="stopped"):
        asyncio.run(batches_of(runner, [request(engine, max_tokens=2)]))
    threads[0].join(60)
    assert not threads[0].is_alive() and engine.stats().steps == 0
