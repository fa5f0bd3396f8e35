"""The queue by which outputs reach a call, from its own thread or another."""

import asyncio
import sys
import threading

import pytest

from serve_app.errors import UnavailableError
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import Options
from serve_app.protocol.request_group import RequestGroup

COUNT = 3000


def new_group():
    return RequestGroup([Request(id="a", prompt=(1,), options=Options(), stream=True)])


def read(group, blocking, tokens):
    async def in_a_loop():
        async for outputs in group.stream():
            tokens.extend(token for output in outputs for token in output.token_ids)

    if blocking:
        tokens.extend(token for output in group.stream_blocking() for token in output.token_ids)
    else:
        asyncio.run(in_a_loop())


@pytest.mark.parametrize("blocking", [False, True])
def test_nothing_is_lost_however_the_threads_interleave(blocking, request):
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)
    group, tokens = new_group(), []

    def write():
        for token in range(COUNT):
            group.put([Output(request_id="a", token_ids=[token])])
        group.put([Output(request_id="a", finish_reason="length")])

    threading.Thread(target=write).start()
    read(group, blocking, tokens)
    assert tokens == list(range(COUNT))


@pytest.mark.parametrize("blocking", [False, True])
def test_a_failure_comes_after_the_outputs_which_a_resumed_request_then_skips(blocking):
    group, tokens = new_group(), []
    group.put([Output(request_id="a", token_ids=[7]), Output(request_id="a", token_ids=[8])])
    group.fail(UnavailableError("lost"))
    with pytest.raises(UnavailableError, match="lost"):
        read(group, blocking, tokens)
    assert tokens == [7, 8] == list(group.remainder("a").progress[0].token_ids)
