"""The dispatcher over real streams, engine threads and engines, with no Ray between them."""

import asyncio
import pickle
import time
from contextlib import aclosing
from dataclasses import replace
from functools import wraps

import pytest

from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError, UnavailableError
from serve_app.protocol.messages import merge_outputs
from serve_app.serving.dispatch.dispatcher import Dispatcher
from serve_app.serving.dispatch.replica_client import Command, OtherModel
from serve_app.serving.dispatch.router import Router
from serve_app.serving.replica import OutputStreams
from tests.support.digest import make_engine
from tests.support.engines import ask, run_together

REFERENCE = make_engine(4000)
ENDLESS = {"max_tokens": 30000, "attention_window": 16}
POISON = 666


class LocalReplica:
    """A `Transport`. It dies of a request with the poisonous seed, or after `lifetime` steps."""

    def __init__(self, blocks=400, lifetime=None, **settings):
        self.engine = make_engine(blocks, speculate=0, **settings)
        add, step = self.engine.add, self.engine.step

        # Death comes on the engine's own thread, so that no request can outrun it.
        def mortal_add(request):
            add(request)
            if request.options.seed == POISON:
                self.thread.close("poisoned")

        def mortal_step():
            time.sleep(0.002)
            if self.engine.stats().steps == lifetime:
                self.thread.close()
                return []
            return step()

        self.engine.add, self.engine.step = mortal_add, mortal_step
        self.thread = EngineThread(lambda: self.engine)
        self.streams = OutputStreams(self.thread, lambda _: None)
        self.taken, self.open, self.answers = [], 0, 0

    async def stream(self, stream_id):
        self.open += 1
        try:
            async with aclosing(self.streams.serve(stream_id)) as messages:
                async for message in messages:
                    yield copy(message)
        finally:
            self.open -= 1

    def send(self, stream_id, command):
        self.taken += command.add
        self.answers += 1
        self.streams.submit(stream_id, [copy(command)])


def copy(message):
    return pickle.loads(pickle.dumps(message))


class Cluster:
    def __init__(self):
        self.resumes, self.members = [], {}
        self.dispatcher = Dispatcher(Router(True), 2, lambda: self.resumes.append(1), 8)

    async def add(self, **settings):
        replica = self.members[str(time.monotonic_ns())] = LocalReplica(**settings)
        self.dispatcher.replicas.set_members(dict(self.members))
        await until(
            lambda: (
                replica.open
                and any(own.transport is replica for own in self.dispatcher.replicas.ready.values())
            )
        )
        return replica

    def remove(self, replica):
        self.members = {name: own for name, own in self.members.items() if own is not replica}
        self.dispatcher.replicas.set_members(dict(self.members))

    def start(self, *requests):
        """A task for the call's merged events, whose `seen` has those so far."""
        seen = []

        async def run():
            call = [replace(request, group_id=requests[0].id) for request in requests]
            async with aclosing(self.dispatcher.run(call)) as batches:
                async for events in batches:
                    seen.extend(events)
            return outcome(seen)

        task = asyncio.create_task(run())
        task.seen = seen
        return task


def with_cluster(test):
    @wraps(test)
    def run():
        async def bounded():
            async with asyncio.timeout(120):
                await test(Cluster())

        asyncio.run(bounded())

    del run.__wrapped__  # Or pytest would look for a fixture.
    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def request(prompt=(1, 2), **options):
    return ask(REFERENCE, list(prompt), **{"ignore_eos": True, "seed": 1} | options)


def outcome(events):
    return {(e.request_id, e.index): (e.text, e.token_ids) for e in merge_outputs(events)}


def undisturbed(*requests):
    return outcome(choice for own in run_together(REFERENCE, requests) for choice in own)


@with_cluster
async def test_a_large_call_spreads_over_the_replicas(cluster):
    replicas = [await cluster.add(max_batch_size=4) for _ in range(2)]
    requests = [request([n % 11, 3], max_tokens=9) for n in range(40)]
    assert await cluster.start(*requests) == undisturbed(*requests)
    assert all(len(replica.taken) >= 8 for replica in replicas)


@with_cluster
async def test_a_large_call_leaves_room_for_another_and_a_hang_up_frees_it(cluster):
    replica = await cluster.add(max_batch_size=2)
    large = cluster.start(*(request(**ENDLESS) for _ in range(20)))
    await until(lambda: replica.taken)
    small = request(max_tokens=4)
    assert await cluster.start(small) == undisturbed(small)
    assert len(replica.taken) == 3
    large.cancel()
    await until(lambda: not replica.engine.busy)
    assert replica.engine.stats().kv_blocks_used == 0


@with_cluster
async def test_calls_wait_by_priority_for_a_new_replica_and_count_as_demand(cluster):
    first = await cluster.add(max_batch_size=1)
    calls = [cluster.start(request(priority=-n, **ENDLESS)) for n in range(6)]
    await until(lambda: len(first.taken) == 2)
    cluster.dispatcher.heartbeat()
    assert first.streams.take_demand() >= 4 * 30000
    second = await cluster.add(max_batch_size=1)
    assert [own.options.priority for own in second.taken] == [-5, -4]
    assert not any(call.done() for call in calls)


@with_cluster
async def test_another_key_does_not_wait_and_priority_moves_only_a_keys_own_calls(cluster):
    def start(key, priority):
        return cluster.start(replace(request(priority=priority, **ENDLESS), key_id=key))

    replica = await cluster.add(max_batch_size=1)
    running = [start("a", 0), start("a", 0)]
    waiting = [start("a", 9), start("b", 5), start("a", -1), start("a", -2)]
    await until(lambda: len(replica.taken) == 3)
    for call in running:
        call.cancel()
    await until(lambda: len(replica.taken) == 4)
    assert [(own.key_id, own.options.priority) for own in replica.taken[2:]] == [
        ("b", 5),
        ("a", -2),
    ]
    assert not any(call.done() for call in waiting)


@with_cluster
async def test_a_call_that_finds_no_replica_asks_for_one(cluster):
    call = cluster.start(one := request())
    await cluster.dispatcher.needs_replica.wait()
    replica = await cluster.add()
    assert await call == undisturbed(one)
    assert not cluster.dispatcher.needs_replica.is_set()
    await until(lambda: not replica.thread.stats.running)
    assert [replica.streams.take_demand() for _ in range(2)] == [1, 0]


@with_cluster
async def test_what_fits_no_replica_is_refused_whole_and_the_rest_goes_where_it_fits(cluster):
    small, large = await cluster.add(blocks=3), await cluster.add(blocks=9)
    call = cluster.start(request(stream=True), request(max_tokens=200, stream=True))
    with pytest.raises(RequestError, match="but it holds 128"):
        await call
    assert not (small.taken or large.taken or call.seen)
    await cluster.start(request(max_tokens=100))
    assert (len(small.taken), len(large.taken)) == (0, 1)


@with_cluster
async def test_a_lost_replicas_streams_resume_exactly(cluster):
    first = await cluster.add(lifetime=7)
    requests = [request(max_tokens=1, stream=True), request(max_tokens=200, n=2, stream=True)]
    call = cluster.start(*requests)
    await until(lambda: cluster.resumes)
    cluster.remove(first)
    second = await cluster.add()
    assert await call == undisturbed(*requests)
    [resumed] = second.taken
    assert resumed.id == requests[1].id and resumed.progress


@with_cluster
async def test_a_replica_that_leaves_finishes_its_requests_and_then_its_stream(cluster):
    leaving = await cluster.add()
    call = cluster.start(long := request(max_tokens=200, stream=True))
    await until(lambda: call.seen)
    staying = await cluster.add()
    cluster.remove(leaving)
    await cluster.start(request(), request())
    assert await call == undisturbed(long)
    await until(lambda: not leaving.open)
    assert (len(leaving.taken), len(staying.taken), cluster.resumes) == (1, 2, [])


@with_cluster
async def test_one_request_never_takes_the_last_replica(cluster):
    victim, survivor = await cluster.add(), await cluster.add()
    poison = cluster.start(request(seed=POISON))
    for losses in (1, 2):
        await until(lambda losses=losses: len(cluster.resumes) == losses)
        cluster.remove(victim)
        innocent = request()
        assert await cluster.start(innocent) == undisturbed(innocent)
        cluster.members[f"new {losses}"] = victim = LocalReplica()
        cluster.dispatcher.replicas.set_members(dict(cluster.members))
    with pytest.raises(UnavailableError, match="lost its replica 3 time"):
        await poison
    assert POISON not in [own.options.seed for own in survivor.taken]


@with_cluster
async def test_the_first_token_is_timed_from_the_calls_start(cluster):
    started, call = time.monotonic(), cluster.start(request(max_tokens=100))
    await cluster.dispatcher.needs_replica.wait()
    await asyncio.sleep(0.05)
    await cluster.add()
    await call
    [event] = call.seen
    rest = 99 * event.token_seconds
    assert (
        rest >= 99 * 0.002
        and 0.05 <= event.first_token_seconds <= time.monotonic() - started - rest
    )


def test_a_replica_drops_the_requests_of_an_ingress_that_has_gone_silent(monkeypatch):
    monkeypatch.setattr("serve_app.serving.replica.HEARTBEAT_SECONDS", 0.001)

    async def run():
        replica = LocalReplica()
        stream = replica.stream("stream_id")
        await anext(stream)
        replica.send("stream_id", Command([request(**ENDLESS)]))
        assert "went silent" in str([message async for message in stream][-1])
        await until(lambda: not replica.engine.busy)

    asyncio.run(asyncio.wait_for(run(), 60))


class Stranger:
    async def stream(self, stream_id):
        yield OtherModel()


@with_cluster
async def test_a_superseded_ingress_keeps_its_last_replica_and_never_uses_the_new_models(cluster):
    dispatcher, old = cluster.dispatcher, await cluster.add()
    dispatcher.replicas.superseded = True
    dispatcher.replicas.set_members({"new": Stranger()})
    await until(lambda: dispatcher.replicas.foreign)
    assert await cluster.start(one := request()) == undisturbed(one)
    call = cluster.start(request(**ENDLESS))
    await until(lambda: len(old.taken) == 2)
    old.thread.close()
    with pytest.raises(UnavailableError, match="being replaced"):
        await call


@with_cluster
async def test_a_silent_replica_first_gets_no_work_and_then_loses_what_it_has(cluster):
    dispatcher, frozen = cluster.dispatcher, await cluster.add()
    frozen.send = lambda *_: None
    call = cluster.start(one := request())
    await until(lambda: next(iter(dispatcher.replicas.ready.values())).in_flight)
    await cluster.add()
    states = []
    for _ in range(5):
        dispatcher.heartbeat()
        states.append((len(dispatcher.replicas.ready), len(cluster.resumes)))
    assert states == [(2, 0), (2, 0), (1, 0), (1, 0), (1, 1)]
    frozen.thread.close()
    assert await call == undisturbed(one)
