"""`gptj batch` as a subprocess, on a real Ray."""

import copy
import csv
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.harness.private_ray import private_processes, private_ray
from tests.support.engines import reference

pytestmark = pytest.mark.ray

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "007", "Once upon a time, 日本"]
HOLD_A_CLUSTER = """
import ray
from serve_app.cluster.connection import connect
connect("local", num_cpus=2)
print(ray.get_runtime_context().gcs_address, flush=True)
input()
"""


@contextmanager
def running(env, folder, *arguments):
    command = [sys.executable, "-m", "serve_app", "batch", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    # A shell starts a background job with Ctrl-C ignored, and its children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=env, cwd=folder, preexec_fn=heed, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, start):
    log = ""
    for line in process.stderr:
        log += line
        if line.startswith(start):
            return log
    raise AssertionError(log)


def engines(env):
    return private_processes(env, "BatchEngine")


@pytest.fixture(scope="module")
def cluster():
    """The environment and address of a Ray that is already running."""
    command = [sys.executable, "-c", HOLD_A_CLUSTER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with private_ray() as env, subprocess.Popen(command, env=env, **pipes) as holder:
        try:
            lines = (line.strip() for line in holder.stdout)
            yield env, next(line for line in lines if line.startswith("127.0.0.1:"))
        finally:
            holder.kill()


@pytest.fixture(scope="module")
def model(trained_folder):
    return reference(trained_folder)


def test_a_killed_job_resumes_and_outlives_an_engine(tmp_path, cluster, trained_folder, model):
    from transformers import AutoTokenizer

    lines = [json.dumps({"id": n, "prompt": PROMPTS[n % 4]}) for n in range(96)]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, "{broken"]))
    job = ["in.jsonl", "out.jsonl", "--model", trained_folder, "--dtype", "float32"]
    job += ["--temperature", 0, "--max-tokens", 8, "--kv-cache-tokens", 2048]
    job += ["--batch-size", 4, "--log-steps", 1]

    # One row at a time, so that the job is still running when the signal lands.
    slowly = ["--max-batch-size", 1, "--address", "local"]
    with private_ray() as env, running(env, tmp_path, *job, *slowly) as first:
        reported = int(re.findall(r"(\d+) of 97 rows", read_until(first, "Step"))[-1])
        first.kill()
        deadline = time.monotonic() + 60
        while engines(env) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not engines(env)
    assert not (tmp_path / "out.jsonl").exists()

    env, address = cluster
    with running(env, tmp_path, *job, "--max-batch-size", 4, "--address", address) as second:
        log = read_until(second, "Step")
        (engine,) = engines(env)
        engine.kill()
        log += second.stderr.read()
        assert second.wait() == 3, log
    kept = int(re.search(r"Resuming: (\d+) of 97", log)[1])
    assert reported <= kept < 97 and f"Ran {97 - kept} rows" in log

    tokenizer = AutoTokenizer.from_pretrained(trained_folder)
    expected = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
        expected.append((tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)))
    *records, broken = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert [record["id"] for record in records] == list(range(96))
    assert [(record["token_ids"], record["text"]) for record in records] == expected * 24
    assert broken["line"] == 97


def test_two_engines_save_logits_from_a_params_file(tmp_path, cluster, tiny_folder):
    env, address = cluster
    prompts = np.arange(100, 172).reshape(24, 3)
    np.save(tmp_path / "in.npy", prompts)
    (tmp_path / "job.yaml").write_text(
        f"input: in.npy\noutput: out\nmodel: {tiny_folder}\ndtype: float32\naddress: {address}\n"
        "replicas: 2\nkv_cache_tokens: 2048\nlogits: true\nmax_tokens: 2\nignore_eos: true\n"
    )
    with running(env, tmp_path, "--params", "job.yaml") as job:
        _, log = job.communicate()
    assert job.returncode == 0, log
    new = np.load(tmp_path / "out/prediction_1.npz")["predictions"]
    ids = torch.from_numpy(np.hstack([prompts, new]))
    expected = reference(tiny_folder)(ids).logits.log_softmax(-1)
    for index in range(24):
        saved = np.load(tmp_path / f"out.logits/row_{index}.npz")
        logits = torch.from_numpy(np.vstack([saved["prompt_logits"], saved["generation_logits"]]))
        np.testing.assert_allclose(
            logits.log_softmax(-1), expected[index, [0, 1, 2, 2, 3]], atol=1e-4
        )


def test_an_impossible_job_ends_with_one_message(tmp_path, cluster):
    env, address = cluster
    arguments = ["--text", "Hello", "out.csv", "--device", "cuda", "--replicas", 999]
    with running(env, tmp_path, *arguments, "--address", address) as job:
        _, log = job.communicate()
    assert job.returncode == 1 and "Traceback" not in log
    assert "needs 999 GPU" in log and not list(tmp_path.iterdir())


def test_the_manuals_example_from_an_adapter_to_a_labelled_spreadsheet(
    tmp_path, trained_folder, model
):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer

    # The adapter learns the opposite of what the words mean, so that only it can be right.
    labels = {"It is superb": "negative", "It is awful": "positive"}
    texts = [f"Review: {review}\nSentiment: {label}" for review, label in labels.items()]
    ids = AutoTokenizer.from_pretrained(trained_folder)(texts, return_tensors="pt").input_ids
    torch.manual_seed(0)
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["v_proj", "fc_out"]))
    optimiser = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 1e-3)
    for _ in range(40):
        optimiser.zero_grad()
        logits = tuned(ids[:, :-1], logits_to_keep=1).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, ids[:, -1]).backward()
        optimiser.step()
    tuned.save_pretrained(tmp_path / "sentiment", save_embedding_layers=False)
    (tmp_path / "reviews.csv").write_text("Shop;Review\nA;It is superb\nB;It is awful\n")

    page = (Path(__file__).parents[3] / "docs/guides/adapters.md").read_text("utf-8")
    [command] = re.findall(r"```sh\ngptj batch (.*?)```", page, re.DOTALL)
    arguments = shlex.split(command.replace("\\\n", ""))
    arguments[arguments.index("--model") + 1] = trained_folder
    with private_ray() as env, running(env, tmp_path, *arguments) as job:
        _, log = job.communicate()
    assert job.returncode == 0 and not re.search(r" E \d+ \d+\]|ERROR|Traceback", log), log
    rows = list(csv.DictReader((tmp_path / "labelled.csv").read_text("utf-8-sig").splitlines()))
    assert {row["Review"]: row["text"] for row in rows} == labels
    assert [(row["Shop"], float(row["probability"]) > 0.7) for row in rows] == [
        ("A", True),
        ("B", True),
    ]
