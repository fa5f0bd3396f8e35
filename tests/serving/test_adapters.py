"""Adapters on a real server: those in the `adapters` setting, and those in `adapters_dir`."""

import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import pytest

from benchmarks.harness.server import wait_for
from tests.serving.calls import Stream, complete, post
from tests.serving.quiet import quiet_server
from tests.support.adapters import peft_greedy, save_adapter, save_kinds
from tests.support.engines import random_ids, reference
from tests.support.http import Api

pytestmark = pytest.mark.ray

PROMPT = random_ids(20)
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The server's working directory."""
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(tiny_folder, folder):
    """Saves each kind of adapter, and maps its name to PEFT's greedy tokens."""
    models = save_kinds(reference(tiny_folder), folder)
    return {name: peft_greedy(model, PROMPT, 8) for name, model in models.items()}


@pytest.fixture(scope="module")
def server(tiny_folder, folder, expected):
    (folder / "live").mkdir()
    settings = {"adapters": "narrow,named=biased", "adapters_dir": "live", "max_loaded_adapters": 2}
    with quiet_server(cwd=folder, model=tiny_folder, served_names="base", **settings) as running:
        yield running


@pytest.fixture
def live(server, folder):
    """The server's `adapters_dir`, emptied of what earlier tests put there."""
    for adapter in (folder / "live").iterdir():
        shutil.rmtree(adapter)
    api = Api(server.url)
    wait_for(lambda: len(api.get("/v1/models").json()["data"]) == 3, "only the listed adapters")
    return folder / "live"


def test_listed_added_replaced_and_broken_adapters_and_a_lost_replica(
    server, folder, live, expected
):
    api = Api(server.url)

    def tokens(name):
        return complete(server, PROMPT, model=name, **GREEDY)[0][1]

    for name in ("mine", str(folder / "wide"), "../wide"):
        assert post(server, model=name).status_code == 404
    shutil.copytree(folder / "wide", live / "mine")
    shutil.copytree(folder / "wide", live / "bad")
    (live / "bad/adapter_config.json").write_text("{")
    (live / "mine/chat_template.jinja").write_text("{{ messages[0].content }}")
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(tokens, ["base", "narrow", "named", "mine"] * 3))
    assert found == [expected[name] for name in (None, "narrow", "biased", "wide")] * 3
    parents = {model["id"]: model["parent"] for model in api.get("/v1/models").json()["data"]}
    assert parents == {"base": None} | dict.fromkeys(["narrow", "named", "bad", "mine"], "base")
    broken = post(server, model="bad")
    assert broken.status_code == 500 and str(folder) not in broken.text
    assert "bad/adapter_config.json is not valid JSON" in broken.text

    [(text, _)] = complete(server, "Hi", model="mine", **GREEDY)
    talk = [{"role": "user", "content": "Hi"}]
    chat = api.ask("/v1/chat/completions", model="mine", messages=talk, **GREEDY)
    assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("mine", text)
    tgi = api.ask("/generate", inputs="Hi", parameters={"adapter_id": "mine", "max_new_tokens": 8})
    assert tgi["generated_text"] == text
    scores = [api.ask("/score", text="Hi", model=name) for name in ("mine", "base")]
    assert scores[0] != scores[1]

    # A stream that began under the old weights ends under them, even on a new replica.
    long = {"model": "mine", "seed": 1, "max_tokens": 1500}
    undisturbed, stream = complete(server, **long), Stream(server, **long)
    [replica] = server.replicas()
    replica.kill()
    shutil.copytree(folder / "narrow", live / "mine", dirs_exist_ok=True)
    assert tokens("mine") == expected["narrow"]
    assert stream.finish() == undisturbed
    assert "is resumed" in server.log()

    for name in ("wide", "narrow") * 2:  # As in a loop of editing and scoring.
        shutil.copytree(folder / name, live / "mine", dirs_exist_ok=True)
        assert tokens("mine") == expected[name]

    [owner] = server.processes("ray::WeightOwner")
    owner.kill()
    assert tokens("named") == expected["biased"]


@contextmanager
def load_on(server, model):
    """Send requests from three threads, and yield a growing list of each reply's tokens.

    The test fails if any request does.
    """
    replies, over = [], threading.Event()

    def client():
        for _ in takewhile(lambda _: not over.is_set(), range(20_000)):
            replies.append(complete(server, PROMPT, model=model, **GREEDY)[0][1])

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            yield replies
        finally:
            over.set()
        for finished in clients:
            finished.result()


def test_rollouts_good_and_bad_fail_no_request(server, folder, live, tiny_folder):
    model, expected = reference(tiny_folder), {}
    for seed, (name, rank) in enumerate({"first": 8, "second": 8, "too-wide": 32}.items()):
        tuned = save_adapter(model, folder / name, seed, r=rank, target_modules="all-linear")
        expected[name] = peft_greedy(tuned, PROMPT, 8)
    assert expected["first"] != expected["second"]
    triage = shutil.copytree(folder / "first", live / "triage")
    page = (Path(__file__).parents[2] / "docs/guides/adapters.md").read_text("utf-8")
    [rollout] = re.findall(r"```sh\n(work=.*?)```", page, re.DOTALL)

    def roll_out(name, between="true"):
        script = rollout.replace("triage-v2", name).replace("&&", f"&& {between} &&")
        subprocess.run(["sh", "-e", "-c", script], cwd=folder, check=True)

    api = Api(server.url)

    def status(name="triage"):
        return {model["id"]: model for model in api.get("/v1/models").json()["data"]}[name]

    def wait_for_failing(count):
        metric = rf"^gptj_adapters_failing\S* {count}\.0$"
        wait_for(lambda: re.search(metric, api.get("/metrics").text, re.M), "the metric")

    with load_on(server, "triage") as replies:

        def wait_for_replies(name):
            seen = len(replies)
            wait_for(lambda: replies[seen:][-9:] == [expected[name]] * 9, name, 60)

        wait_for_replies("first")
        first = status()
        roll_out("second", between="sleep 1.2")  # The server checks while the folder is missing.
        wait_for_replies("second")
        second = api.get("/v1/models/triage").json()
        assert first["version"] != second["version"] and second["error"] is None

        roll_out("too-wide")
        wait_for_failing(1)
        wait_for_replies("second")
        assert status() == second | {"error": "triage has rank 32, but max_adapter_rank is 16"}
        wait_for(lambda: "last good version keeps serving" in server.log(), "the log")

        for file in triage.iterdir():
            file.unlink()
        wait_for(lambda: "has no adapter_config" in status()["error"], "the empty folder")
        wait_for_replies("second")

        roll_out("first")
        wait_for_replies("first")
        assert status() == first
        wait_for_failing(0)
    assert {*map(tuple, replies)} == {tuple(expected["first"]), tuple(expected["second"])}

    # Nested folders are reported without any request: one from a `mv` onto the old folder, and one
    # from an archive with an extra level.
    shutil.copytree(folder / "second", triage / ".new")
    shutil.copytree(folder / "second", live / "unzipped/adapter")
    wait_for_failing(2)
    for name, nested in {"triage": "triage/.new", "unzipped": "unzipped/adapter"}.items():
        assert f"{nested!r} is nested" in status(name)["error"]
        wait_for(lambda nested=nested: f"{nested!r} is nested" in server.log(), "the log")
    refused = post(server, model="unzipped")
    assert refused.status_code == 500 and "is nested" in refused.text

    shutil.rmtree(triage)
    wait_for(lambda: post(server, model="triage").status_code == 404, "the removal")
