"""The one Python interface, in this process and over HTTP. tests/serving runs it over a handle."""

import asyncio
import os
import pickle
import pty
import re
import subprocess
import sys
import termios
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from inspect import signature
from pathlib import Path
from textwrap import indent
from typing import get_type_hints

import numpy as np
import pytest
import torch

from serve_app import LLM, AsyncClient, AsyncLLM, Classification, Client, RequestError
from serve_app.errors import UnavailableError
from serve_app.interface import options as typed
from serve_app.protocol.calls.tasks import ChatArguments, Extras
from serve_app.protocol.options import READING_OPTIONS, Options
from serve_app.protocol.pooling import EmbeddingOptions, Truncation
from tests.support import heads
from tests.support.engines import load_engine, parsing_once, reference
from tests.support.hooks import random_vectors
from tests.support.http import LocalEngineClient, Troubled, serving
from tests.support.interface_suite import Awaited, InterfaceSuite

pytestmark = pytest.mark.slow

SETTINGS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 4096}
ROOT = Path(__file__).parents[2]


@contextmanager
def server_of(folder):
    engine_client = LocalEngineClient(load_engine(folder, **SETTINGS))
    with serving(engine_client) as server:
        yield server
    engine_client.thread.close()


@contextmanager
def opened(kind, folder):
    """Yield a model with blocking methods, and the thread of its engine."""
    if kind in (LLM, AsyncLLM):
        with parsing_once():
            model = kind(folder, **SETTINGS)
        with Awaited(model) if kind is AsyncLLM else model as blocking:
            yield blocking, model._transport._thread
        return
    with server_of(folder) as server:
        model = kind(server.url)
        with Awaited(model) if kind is AsyncClient else model as blocking:
            yield blocking, server.engine_client.thread


KINDS = [LLM, AsyncLLM, Client, AsyncClient]


@pytest.fixture(scope="module", params=KINDS)
def model_and_thread(request, tiny_folder):
    with opened(request.param, tiny_folder) as pair:
        yield pair


class TestEachClass(InterfaceSuite):
    @pytest.fixture
    def model(self, model_and_thread):
        return model_and_thread[0]

    @pytest.fixture
    def running(self, model_and_thread):
        thread = model_and_thread[1]
        return lambda: thread.stats.running + thread.stats.waiting


@pytest.fixture(scope="module")
def server(narrow_folder):
    with server_of(narrow_folder) as server:
        yield server


def test_each_class_classifies_as_transformers_does(narrow_folder, tmp_path):
    logits = heads.classifier(narrow_folder, tmp_path)(torch.tensor([[5, 6, 7]])).logits[0]
    for kind in KINDS:
        with opened(kind, tmp_path) as (model, _):
            assert model.classify([5, 6, 7]) == [
                Classification(
                    heads.LABELS[logits.argmax()],
                    pytest.approx(logits.softmax(0).tolist(), abs=1e-4),
                    pytest.approx(logits.tolist(), abs=1e-4),
                )
            ]


@pytest.mark.parametrize(
    "name",
    [
        "generate",
        "stream",
        "chat",
        "stream_chat",
        "score",
        "embed",
        "classify",
        "hidden_states",
        "lens",
    ],
)
def test_blocking_and_async_methods_take_the_same_arguments(name):
    assert len({tuple(signature(getattr(kind, name)).parameters.values()) for kind in KINDS}) == 1


def test_the_typed_options_are_those_that_are_checked():
    reading = {*READING_OPTIONS, "priority"}
    generation = {*Options.model_fields, *Extras.model_fields}
    classify = reading | Truncation.model_fields.keys()
    for declared, checked in [
        (typed.ReadingOptions, reading),
        (typed.GenerationOptions, generation),
        (typed.ChatOptions, generation | ChatArguments.model_fields.keys()),
        (typed.ClassifyOptions, classify),
        (typed.EmbedOptions, classify | EmbeddingOptions.model_fields.keys()),
    ]:
        assert get_type_hints(declared).keys() == checked


def test_mypy_checks_a_users_calls(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "from serve_app import AsyncClient, Client\n"
        "text: str = Client().generate(['a', [1]], temperature=0, stop=['.'])[0].text\n"
        "Client().generate('a', temprature=0)\n"
        "Client().embed('a', input_type='question')\n"
        "AsyncClient().stream('a', max_tokens='many')\n"
        "number: int = Client().chat([{'role': 'user', 'content': 'Hi'}])[0].text\n"
    )
    # Only the modules that declare the methods are read, since torch would take mypy a minute.
    names = ("__init__.py", "client/__init__.py", "interface", "protocol/calls/types.py")
    sources = [ROOT / "serve_app" / name for name in names]
    flags = ["--config-file=", "--follow-imports=skip", "--no-site-packages", "--no-incremental"]
    command = [sys.executable, "-m", "mypy", *flags, program, *sources]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    errors = [line for line in printed.splitlines() if "program.py" in line and ": error" in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4", "5", "6"], printed


@pytest.mark.parametrize("number", [0, 1])
def test_an_example_of_the_reference_runs(trained_folder, capsys, number):
    """As it is written, but for a smaller Pythia."""
    page = (ROOT / "docs/reference/python.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]
    with parsing_once():
        exec(code.replace("EleutherAI/pythia-410m", str(trained_folder)), {})
    assert len(capsys.readouterr().out.splitlines()) >= (4, 101)[number]


def test_the_examples_of_internals_run(trained_folder, capsys):
    page = (ROOT / "docs/reference/internals.md").read_text("utf-8")
    steer, trace = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"np": np, "context": "Rome is in", "answer": " Italy", "subject": [0, 1]}
    names["noise_vectors"] = random_vectors(2, 512)
    code = steer.replace("EleutherAI/pythia-410m", str(trained_folder)) + indent(trace, "    ")
    with parsing_once():
        exec(code + "    [whole] = llm.score(answer, context)", names)
    assert capsys.readouterr().out.splitlines()[-1].startswith("6 [")
    first, *_, last = names["scores"]
    assert first.logprob != last.logprob == pytest.approx(names["whole"].logprob, abs=1e-3)


def test_a_closed_model_says_so(narrow_folder):
    with LLM(narrow_folder, **SETTINGS) as llm:
        stream = llm.stream("a", max_tokens=30000, attention_window=32, ignore_eos=True)
    for use in (lambda: llm.generate("a"), lambda: list(stream)):
        with pytest.raises(UnavailableError, match=r"closed|stopped"):
            use()


def test_async_calls_share_the_engines_steps(narrow_folder):
    async def steps():
        async with AsyncLLM(narrow_folder, **SETTINGS) as llm:
            calls = [llm.generate([n], max_tokens=50, ignore_eos=True) for n in range(8)]
            await asyncio.gather(*calls)
            return llm._transport.engine.stats().steps

    assert asyncio.run(steps()) < 2 * 50


@pytest.mark.parametrize(
    ("count", "options", "shown"),
    [(40, {}, True), (40, {"progress": False}, False), (2, {}, False)],
)
def test_a_long_list_shows_progress_on_a_terminal(server, monkeypatch, count, options, shown):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with os.fdopen(theirs, "w") as terminal, os.fdopen(ours, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        Client(server.url).generate(["a"] * count, max_tokens=1, **options)
        print("done", file=terminal, flush=True)
        seen = b""
        while b"done" not in seen:
            seen += screen.read(65536)
    assert (b"/%d" % count in seen) is shown


def test_no_progress_is_written_to_a_file(server, capsys):
    Client(server.url).generate(["a"] * 40, max_tokens=1)
    assert capsys.readouterr().err == ""


def test_a_client_splits_a_body_past_the_servers_limit(server):
    texts = [f"{n:03}" * 50 for n in range(20)]
    with serving(server.engine_client, max_body_bytes=1024) as small:
        found = Client(small.url).embed(texts)
        with pytest.raises(RequestError, match="over the limit of 1024 bytes"):
            Client(small.url).embed("a" * 2000)
    np.testing.assert_allclose(found, Client(server.url).embed(texts), atol=1e-5)


def test_too_many_logits_are_refused_before_any_work(server):
    steps = server.engine_client.stats().steps
    with pytest.raises(RequestError, match=r"^logits: .* Lower max_tokens"):
        Client(server.url).generate("a", logits=True, n=16, max_tokens=30000, attention_window=32)
    assert server.engine_client.stats().steps == steps


class Counting(Troubled):
    """An engine client that records the requests of each call."""

    def __init__(self, engine_client):
        super().__init__(engine_client, [])
        self.calls = []

    def run(self, requests):
        self.calls.append(requests)
        return super().run(requests)


def test_a_split_list_keeps_each_contexts_answers_in_one_request(server, narrow_folder):
    pairs = [([context], [answer]) for answer in range(5) for context in range(60)]
    contexts, texts = zip(*pairs, strict=True)
    with serving(counting := Counting(server.engine_client)) as api:
        found = Client(api.url).score(texts, contexts)
    assert [len(requests) for requests in counting.calls] == [51, 9]
    rows = reference(narrow_folder)(torch.arange(60)[:, None]).logits[:, 0].log_softmax(-1)
    assert [one.logprob for one in found] == pytest.approx(rows[:, :5].T.flatten(), abs=1e-4)


def test_a_split_list_keeps_each_prompts_interventions_and_sends_a_shared_vector_once(server):
    shared = {"layer": 0, "add": np.ones((100, 32)), "positions": range(100)}  # 17 kB in base64
    own = random_vectors(300, 32)
    each = [[shared, {"layer": 0, "set": row, "positions": [-1]}] for row in own]
    with serving(counting := Counting(server.engine_client), max_body_bytes=300_000) as api:
        found = Client(api.url).hidden_states(["a" * 100] * 300, [0], interventions=each)
    np.testing.assert_array_equal(np.array(found)[:, 0, 0], own)
    assert [len(requests) for requests in counting.calls] == [256, 44]


def test_a_large_shared_vector_is_not_sent_again_for_each_prompt(server):
    changes = [
        {"layer": 0, "add": rows, "positions": range(100)} for rows in np.ones((70, 100, 32))
    ]
    with serving(counting := Counting(server.engine_client)) as api:
        Client(api.url).hidden_states(["a" * 100] * 4, [0], interventions=changes)  # 1.2 MB
    assert [len(requests) for requests in counting.calls] == [4]


def test_a_client_splits_a_call_whose_reply_could_pass_the_limit(tiny_folder):
    asked = {"n": 16, "attention_window": 32, "hidden_states": True}
    asked |= {"allowed_token_ids": [7], "stop_token_ids": [7]}
    engine_client = LocalEngineClient(load_engine(tiny_folder, kv_cache_tokens=16384))
    with serving(counting := Counting(engine_client)) as api:
        found = Client(api.url).generate(["a", "b"], max_tokens=12000, **asked)
        with pytest.raises(RequestError, match=r"^hidden_states: .* 67108864 .* lower max_tokens"):
            Client(api.url).generate("a", max_tokens=24000, **asked)
    engine_client.thread.close()
    assert [choice.hidden_states.shape for choice in found] == [(3, 1, 64)] * 32
    assert [len(requests) for requests in counting.calls] == [1, 1]


def test_only_the_unanswered_prompts_are_sent_again(server):
    class OneAtATime(Troubled):
        sizes = ()

        async def run(self, requests):
            self.sizes += (len(requests),)
            for number, request in enumerate(requests):
                if number == 2:
                    raise UnavailableError("the replica was lost")
                async for batch in server.engine_client.run([request]):
                    yield batch

    engine_client = OneAtATime(server.engine_client, [])
    with serving(engine_client) as troubled:
        found = Client(troubled.url, retries=1).generate(list("abcde"), seed=1)
    assert found == Client(server.url).generate(list("abcde"), seed=1)
    assert engine_client.sizes == (5, 3, 1)


def test_a_client_serves_one_event_loop_after_another_and_can_be_pickled(server):
    client = AsyncClient(server.url)
    first, second = (asyncio.run(client.generate("a", seed=1)) for _ in range(2))
    assert first == second == asyncio.run(pickle.loads(pickle.dumps(client)).generate("a", seed=1))
    assert asyncio.run(client.status())["ready"]


def test_clients_that_are_never_closed_or_are_forked_work_in_silence(server):
    script = """
import asyncio, gc, multiprocessing, sys
from serve_app import AsyncClient, Client

def ask(_=None):
    return client.generate("a", seed=1)[0].text

client = Client(sys.argv[1])
text = ask()
assert Client(sys.argv[1]).generate("a", seed=1)[0].text == text
assert asyncio.run(AsyncClient(sys.argv[1]).generate("a", seed=1))[0].text == text
cycle = Client(sys.argv[1])
cycle.itself = cycle
cycle.status()
del cycle
gc.collect()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(ask, [0]) == [text] == [ask()]
stream = client.stream("a", max_tokens=30000, attention_window=32, ignore_eos=True)
next(stream)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, server.url], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    server.engine_client.wait_until_idle()


def test_a_proxy_in_the_environment_is_used_and_netrc_does_not_replace_the_key(
    server, monkeypatch, tmp_path
):
    (netrc := tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(netrc))
    with serving(server.engine_client, api_key="sesame") as keyed:
        assert Client(keyed.url, api_key="sesame").score("a")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with recording_proxy() as (address, lines):
            monkeypatch.setenv("http_proxy", address)
            with pytest.raises(UnavailableError, match="502"):
                Client(keyed.url, retries=0).score("a")
    assert lines == [f"{keyed.url}/python/v1"]


@contextmanager
def recording_proxy():
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(502)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", paths
        proxy.shutdown()
