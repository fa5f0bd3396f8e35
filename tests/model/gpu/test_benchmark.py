import os
import subprocess
import sys

import pytest

from benchmarks import gpu, gpu_check
from serve_app.model.gpu.tuning import FIRST_WITH_FP8
from tests.support.gpu import best_gpu

ON_THE_CPU = ["--tiny", "--device", "cpu", "--dtype", "float32", "--tokens", "3"]
ON_A_GPU = ["--tiny", "--tokens", "16"]
NEEDS_FP8 = pytest.mark.skipif(best_gpu().capability < FIRST_WITH_FP8, reason="no card with FP8")


@pytest.mark.parametrize(
    "arguments",
    [
        ON_THE_CPU,
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
        [*ON_THE_CPU, "--quantize", "int4", "--kv-dtype", "int8"],
        [*ON_THE_CPU, "--quantize", "fp8"],
        pytest.param([*ON_A_GPU, "--quantize", "int8"], marks=pytest.mark.gpu),
        pytest.param(
            [*ON_A_GPU, "--quantize", "int4", "--kv-dtype", "int8"], marks=pytest.mark.gpu
        ),
        pytest.param([*ON_A_GPU, "--quantize", "fp8"], marks=[pytest.mark.gpu, NEEDS_FP8]),
    ],
)
def test_it_checks_the_logits_and_then_prints_both_batch_sizes(capsys, arguments):
    gpu.main(arguments)
    report = capsys.readouterr().out
    assert "Logits differ from transformers' by at most" in report
    rows = [line.split("|") for line in report.splitlines()[-2:]]
    assert [int(row[1]) for row in rows] == [1, 64]
    assert all(float(cell) > 0 for row in rows for cell in (row[2], row[3], row[5]))


def test_wrong_logits_are_not_timed(monkeypatch):
    right = gpu.Ours.forced_logits
    monkeypatch.setattr(gpu.Ours, "forced_logits", lambda *args: right(*args).roll(1, 0))
    with pytest.raises(SystemExit, match="nothing was timed"):
        gpu.main(ON_THE_CPU)


@pytest.mark.slow
def test_gpu_check_needs_no_ray_and_no_download_and_ends_in_a_report(tmp_path):
    for package in ("ray", "fastapi"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    empty = dict.fromkeys(("PYTHONPATH", "HF_HOME", "XDG_CACHE_HOME"), str(tmp_path))
    command = [sys.executable, "-m", "benchmarks.gpu_check", *ON_THE_CPU]
    done = subprocess.run(command, env=os.environ | empty, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    report = done.stdout.partition("== Report")[2]
    assert report.count(": passed (") == 3 and "| 64 |" in report


def test_a_stage_that_fails_or_runs_late_does_not_pass():
    assert gpu_check.run(gpu_check.Stage("A", ["-c", "exit(1)"], 60), 60)[0] is False
    passed, [verdict] = gpu_check.run(gpu_check.Stage("A", ["-c", "while 1: pass"], 0.1), 60)
    assert not passed and "out of time" in verdict
