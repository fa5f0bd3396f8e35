"""When `gptj batch` needs Ray, and how it stops on Ctrl-C with and without Ray."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.harness.private_ray import private_ray
from serve_app.offline.job import load_job
from serve_app.offline.pool.local import needs_ray
from tests.offline.pool.test_command import read_until, running
from tests.support.engines import reference_greedy


@pytest.mark.parametrize(
    ("flags", "gpus", "wanted"),
    [
        ({}, 0, False),
        ({}, 1, False),
        ({}, 2, True),
        ({"device": "cpu"}, 2, False),
        ({"replicas": 1}, 2, False),
        ({"replicas": 2}, 0, True),
        ({"tensor_parallel": 2}, 0, True),
        ({"address": "local"}, 0, True),
    ],
)
def test_when_it_takes_ray(monkeypatch, tmp_path, flags, gpus, wanted):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    job = load_job({"text": "Hi"} | flags)
    assert needs_ray(job) == wanted
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert needs_ray(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    "address", [[], pytest.param(["--address", "local"], marks=pytest.mark.ray)], ids=["own", "Ray"]
)
def test_ctrl_c_is_quiet_exits_with_130_and_loses_nothing(tmp_path, tiny_folder, address):
    (tmp_path / "in.jsonl").write_text("[1, 2, 3]\n" * 400)
    job = ["in.jsonl", "out.jsonl", "--model", tiny_folder, "--temperature", 0, "--max-tokens", 40]
    with private_ray() as env:
        slowly = ["--max-batch-size", 1, "--batch-size", 2, "--log-steps", 1, *address]
        with running(env, tmp_path, *job, *slowly) as first:
            read_until(first, "Step")
            children = psutil.Process(first.pid).children()
            assert bool(children) == bool(address)
            for process in [first, *children]:  # A terminal signals the whole process group.
                process.send_signal(signal.SIGINT)
            said = [line for line in first.stderr if not line.startswith("Step")]
            assert first.wait() == 130
        assert "".join(said).strip() == "Stopped. The same command carries on from here."
        command = [sys.executable, "-m", "serve_app", "batch", *map(str, job)]
        log = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True).stderr
    assert 0 < int(re.search(r"Resuming: (\d+) of 400", log)[1]) < 400
    records = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [one["token_ids"] for one in records] == [
        reference_greedy(tiny_folder, [1, 2, 3], 40)
    ] * 400
