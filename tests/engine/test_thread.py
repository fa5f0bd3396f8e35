"""The engine thread, with a real engine and no Ray."""

import asyncio
import threading
import time
from contextlib import aclosing, nullcontext
from types import SimpleNamespace

import pytest

from serve_app.engine import thread
from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError, UnavailableError
from serve_app.protocol.messages import merge_outputs
from serve_app.protocol.options import Options
from serve_app.protocol.request_group import OutputQueue
from tests.support.engines import ask, load_engine

pytestmark = pytest.mark.slow


@pytest.fixture
def engine(tiny_folder):
    return load_engine(tiny_folder, dtype="float32", kv_cache_tokens=1024, speculate=0)


@pytest.fixture
def driver(engine):
    engine.stream_rate = 1e-3
    driver = EngineThread(lambda: engine)
    yield driver
    until_idle(driver)
    driver.close()


def until_idle(driver):
    deadline = time.monotonic() + 60
    while driver.engine.busy or driver.stats.running:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def request(engine, **options):
    options = Options(ignore_eos=True, seed=4, **options)
    return engine.processor.request("Hello there", options, stream=True)


async def batches_of(driver, requests, stop_after=None):
    batches = []
    async with aclosing(driver.run(requests)) as results:
        async for batch in results:
            batches.append(batch)
            if len(batches) == stop_after:
                break
    return batches


def whole(batches):
    events = merge_outputs(event for batch in batches for event in batch)
    return {(event.request_id, event.index): (event.text, event.token_ids) for event in events}


def test_a_low_stream_rate_joins_the_tokens_between_the_first_and_the_last(engine, driver):
    accepted, *batches = asyncio.run(batches_of(driver, [request(engine, max_tokens=40)]))
    sizes = [len(event.token_ids) for batch in batches for event in batch]
    assert (accepted, sizes[0], sum(sizes)) == ([], 1, 40) and len(sizes) < 20


def test_leaving_early_frees_the_engine(engine, driver):
    before = engine.stats().generated_tokens
    asyncio.run(batches_of(driver, [request(engine, max_tokens=500, n=2)], stop_after=2))
    until_idle(driver)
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
    run = engine.runner.run
    engine.runner.run = lambda *step: entered.set() or (go_on.wait(60) and run(*step))
    driver = EngineThread(lambda: engine, stall_timeout=10)

    async def watch():
        driver.submit(OutputQueue(), [ask(engine, [1] * 160, prefix_lm=prefix_lm)])
        assert entered.wait(60)
        for _ in range(9):
            driver.check()
            clock[0] += 9
            engine.runner.model.layers_run += layers_go_on

    with pytest.raises(UnavailableError, match="stalled") if stalls else nullcontext():
        try:
            asyncio.run(watch())
        finally:
            driver.close()
            go_on.set()


def test_one_request_that_cannot_fit_refuses_its_whole_call(engine, driver):
    steps = engine.stats().steps
    with pytest.raises(RequestError, match="KV cache"):
        asyncio.run(batches_of(driver, [request(engine), request(engine, max_tokens=2000)]))
    assert engine.stats().steps == steps


def test_a_request_sent_again_replaces_its_first_try(engine, driver):
    async def twice(requests):
        first = driver.run(requests)
        await anext(first)
        second = await batches_of(driver, requests)
        with pytest.raises(UnavailableError, match="sent again"):
            async for _ in first:
                pass
        return second

    [(_, tokens)] = whole(asyncio.run(twice([request(engine, max_tokens=100)]))).values()
    assert len(tokens) == 100


def test_the_engine_is_built_on_the_thread_that_steps_it(engine, monkeypatch):
    threads, step = set(), engine.step
    monkeypatch.setattr(engine, "step", lambda: threads.add(threading.current_thread()) or step())
    driver = EngineThread(lambda: threads.add(threading.current_thread()) or engine)
    asyncio.run(batches_of(driver, [request(engine, max_tokens=2)]))
    driver.close()
    assert [thread.name for thread in threads] == ["engine"]


def test_no_step_begins_once_the_thread_is_closed(engine, monkeypatch):
    threads, add = [], engine.add
    driver = EngineThread(lambda: threads.append(threading.current_thread()) or engine)
    monkeypatch.setattr(engine, "add", lambda request: add(request) or driver.close())
    with pytest.raises(UnavailableError, match="stopped"):
        asyncio.run(batches_of(driver, [request(engine, max_tokens=2)]))
    threads[0].join(60)
    assert not threads[0].is_alive() and engine.stats().steps == 0
