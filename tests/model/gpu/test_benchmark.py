import os
import subprocess
import sys
from dataclasses import replace
from statistics import mean

import pytest

from benchmarks import gpu, gpu_check, gpu_loads
from tests.support import card as simulated
from tests.support.gpu import shorten_start

ON_THE_CPU = ["--tiny", "--device", "cpu", "--dtype", "float32", "--tokens", "3"]
ON_A_GPU = ["--tiny", "--tokens", "16"]


def assert_reported(report):
    assert "Logits differ from transformers' by at most" in report
    rows = [list(map(str.strip, line.split("|"))) for line in report.strip().splitlines()[-4:]]
    assert [(row[1], row[4]) for row in rows] == [
        ("batch 1", "185"),
        ("batch 64", "10907"),
        ("batch 1,024", "26150"),
        ("MLPerf", "2583"),
    ]
    assert all(float(row[2]) > 0 for row in rows) and all(float(row[3]) > 0 for row in rows[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [[], ["--quantize", "int4", "--kv-dtype", "int8"], ["--quantize", "fp8"]]
)
def test_it_checks_the_logits_and_then_prints_every_load(capsys, precision):
    gpu.main([*ON_THE_CPU, *precision])
    assert_reported(capsys.readouterr().out)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "precision",
    [
        [],
        ["--quantize", "int8"],
        ["--quantize", "int4", "--kv-dtype", "int8"],
        ["--quantize", "fp8"],
    ],
    ids=str,
)
def test_it_does_so_on_a_card(request, capsys, monkeypatch, precision):
    if "fp8" in precision:
        request.getfixturevalue("fp8_card")
    if simulated.installed():  # It takes a tenth of a second for each token.
        shorten_start(monkeypatch, buckets=(1,))
        few = [load._replace(lengths=[(2, 2)]) for load in gpu_loads.loads()]
        monkeypatch.setattr(gpu, "loads", lambda _: few)
        monkeypatch.setattr(gpu, "CHECKED_PROMPTS", (18,))
        monkeypatch.setattr(gpu, "SECONDS_A_FIGURE", 1e-9)
        monkeypatch.setattr(gpu, "BANDWIDTH_VALUES", {"cuda": 2**10})
        monkeypatch.setattr(
            gpu, "TINY", replace(gpu.TINY, vocab_size=64, width=64, inner=64, layers=1)
        )
    gpu.main([*ON_A_GPU, *precision])
    report = capsys.readouterr().out
    assert "Triton kernels" in report and "CUDA graphs" in report
    assert_reported(report)


def test_the_mlperf_load_has_that_tasks_lengths():
    prompts, outputs = zip(*gpu_loads.loads()[-1].lengths, strict=True)
    assert mean(prompts) == pytest.approx(900, rel=0.05) and max(prompts) <= 1919
    assert mean(outputs) == pytest.approx(69, rel=0.05)
    assert min(outputs) >= 30 and max(outputs) <= 128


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
    assert report.count(": passed (") == 3 and "| MLPerf |" in report


def test_a_stage_that_fails_or_runs_late_does_not_pass():
    assert gpu_check.run(gpu_check.Stage("A", ["-c", "exit(1)"], 60), 60)[0] is False
    passed, [verdict] = gpu_check.run(gpu_check.Stage("A", ["-c", "while 1: pass"], 0.1), 60)
    assert not passed and "out of time" in verdict
