"""`gptj tune` on a GPU, and the start that follows it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from serve_app.model.gpu import checks, gpu_runner
from serve_app.model.gpu.backends import plain_backend
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.tuner.trials import ROUNDS, Trials
from serve_app.model.gpu.tuning import ONE_QUERY
from serve_app.model.gpu.tuning_cache import save_tuning, tuning_path
from serve_app.settings.engine import EngineSettings
from tests.support.engines import load_engine, reference_greedy, run
from tests.support.gpu import SMALL, on_this_card, random_parts, shorten_start

pytest.importorskip("triton")

from serve_app.model.gpu.fused import FusedBackend

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SETTINGS = EngineSettings(gpu_path="kernels", kv_cache_tokens=64)


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path, narrow_folder):
    shorten_start(monkeypatch, buckets=(1,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return os.environ | on_this_card(tmp_path)


def tune(env, *flags):
    command = [sys.executable, "-m", "serve_app", "tune", *map(str, flags)]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def start():
    return gpu_runner(SMALL, random_parts(SMALL, torch.float16), torch.float16, SETTINGS)


@pytest.fixture
def saved():
    """A tuning that `start` will load, and the path of its file."""
    lineup = Trials(SMALL, torch.float16, SETTINGS).lineup()
    tuning = lineup.defaults.with_tile("decode", lineup.candidates["decode"][1])
    save_tuning(lineup.path, tuning)
    return tuning, lineup.path


def test_the_command_tunes_without_ray_and_the_next_start_uses_it(env, narrow_folder, tmp_path):
    for package in ("ray", "fastapi"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), env.get("PYTHONPATH", ".")])
    done = tune(env | {"GPTJ_KV_DTYPE": "int8"}, "--model", narrow_folder, "--seconds", 900)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Tuning the .*: +\d+%", done.stderr) and "Passed over" not in done.stderr
    header, *rows = (re.split(r" {2,}", row) for row in done.stdout.split("\n\n")[0].splitlines())
    assert header == ["Kernel", "Workload", "Before, µs", "After, µs", "Speed-up", "Chosen"]
    assert {"Decode", "Decode, shared prompt", "Prefill"} <= {row[0] for row in rows}
    assert all(float(row[4]) >= 0.99 for row in rows)

    settings = {"device": "cuda", "kv_cache_tokens": 64}
    engine = load_engine(narrow_folder, kv_dtype="int8", **settings)
    assert "Triton kernels tuned for this GPU, CUDA graphs" in engine.describe()
    (found,) = run(engine, [5, 6], max_tokens=3, temperature=0)
    assert found.token_ids == reference_greedy(narrow_folder, [5, 6], 3)


def test_the_command_names_what_the_gpu_lacks(card, env, narrow_folder, tmp_path):
    done = tune(env, "--model", narrow_folder, "--quantize", "fp8")
    assert done.returncode == 1 and not list(tmp_path.rglob("*.json"))
    assert done.stderr == "error: quantize: the simulated A100 has no FP8; use quantize=int8\n"


@pytest.mark.parametrize(
    ("name", "given"),
    [("T4", {"quantize": "int4"}), ("H100", {"quantize": "fp8", "kv_dtype": "int8"})],
)
def test_every_candidate_passes_its_check_and_is_timed(card, monkeypatch, name, given):
    card.become(name)
    monkeypatch.setattr("serve_app.model.gpu.tuner.trials.ROUNDS", 1)
    trials = Trials(replace(SMALL, inner=64), torch.float16, SETTINGS.but(**given))
    # Row counts share candidates, so each is tried at the fewest rows.
    tried = set()
    for slot, tiles in trials.lineup().candidates.items():
        for tile in tiles:
            if (key := (isinstance(slot, int) or slot, tile)) not in tried:
                tried.add(key)
                assert all(min(own[0]) > 0 for own in trials.run(slot, tile).values())
    assert len(tried) > 15


def test_a_wrong_candidate_is_not_timed(monkeypatch):
    right = FusedBackend.attend_and_activate

    def wrong_with_one_query(self, *arguments, **named):
        return right(self, *arguments, **named) * (1.1 if self.tuning.decode.keys == 16 else 1)

    monkeypatch.setattr(FusedBackend, "attend_and_activate", wrong_with_one_query)
    trials = Trials(SMALL, torch.float16, SETTINGS)
    assert {len(rounds) for rounds in trials.run("decode", ONE_QUERY).values()} == {ROUNDS}
    with pytest.raises(checks.Disagreement):
        trials.run("decode", replace(ONE_QUERY, keys=16))


def test_a_start_takes_the_saved_tiles_and_times_nothing(saved, monkeypatch):
    monkeypatch.setattr(Gpu, "capture", pytest.fail)
    runner = start()
    assert runner.describe() == "Triton kernels tuned for this GPU"
    assert runner.model.backend.tuning == saved[0]


def test_another_gpu_library_shape_or_precision_has_a_tuning_of_its_own(card, monkeypatch):
    def path(config=SMALL, dtype=torch.float16, **given):
        gpu, settings = Gpu(), SETTINGS.but(**given)
        return tuning_path(gpu, plain_backend(gpu, config, dtype, settings), settings.quantize)

    paths = [path(), path(dtype=torch.bfloat16), path(quantize="int8"), path(kv_dtype="int8")]
    paths += [path(replace(SMALL, heads=2)), path(replace(SMALL, heads=2), tensor_parallel=2)]
    assert path(replace(SMALL, layers=9, vocab_size=99), max_batch_size=3) == paths[0]
    card.become("L4")
    paths.append(path())
    monkeypatch.setattr("triton.__version__", "99")
    assert len({*paths, path()}) == 8


@pytest.mark.warns
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: text.replace('"stages": ', '"stages": 300'),
        lambda text: text.replace('"warps"', '"wasps"'),
        lambda text: json.dumps(json.loads(text) | {"products": []}),
    ],
    ids=["cut short", "zeroed", "another number", "another name", "a part missing"],
)
def test_a_damaged_tuning_gives_way_to_the_defaults(saved, caplog, monkeypatch, damage):
    monkeypatch.setattr("serve_app.model.gpu.check_kernels", lambda *_: None)
    _, path = saved
    path.write_text(damage(path.read_text()))
    assert start().describe() == "Triton kernels"
    [warning] = caplog.messages
    assert f"The tuning in {path} is damaged" in warning


@pytest.mark.warns
@pytest.mark.usefixtures("saved")
def test_a_tuning_that_fails_its_check_gives_way_to_the_defaults(monkeypatch, caplog):
    right = FusedBackend.attend_and_activate
    monkeypatch.setattr(
        FusedBackend,
        "attend_and_activate",
        lambda self, *rest: right(self, *rest) * (1 + self.tuned),
    )
    assert start().describe() == "Triton kernels"
    [warning] = caplog.messages
    assert re.match("The tuned Triton kernels failed .* using the default tiles", warning)
