"""`make gpu-check`: the order of its stages, their verdicts, and its report when it is cut off."""

import os
import subprocess
import sys
import time

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import FAILED, PASSED, UNFINISHED, Job
from serve_app.model.machine.cache_folder import cache_folder
from tests.support.gpu import on_this_card


def python(code):
    return Job(["-c", code])


def verdict(job, seconds=60):
    lines = []
    return gpu_check.run_job(job, time.monotonic() + seconds, lines.append), lines


@pytest.mark.slow
def test_it_needs_no_ray_and_no_download_and_saves_what_it_prints(tmp_path):
    for package in ("ray", "fastapi"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    empty = dict.fromkeys(("PYTHONPATH", "HF_HOME", "XDG_CACHE_HOME"), str(tmp_path))
    cache_folder().mkdir(parents=True, exist_ok=True)
    (tmp_path / cache_folder().name).symlink_to(cache_folder())  # It has the compiled CPU kernels.
    report = tmp_path / "report.txt"
    flags = ["logits", "tests", "--tiny", "--device", "cpu", "--report", report]
    command = [sys.executable, "-m", "benchmarks.gpu_check", *flags]
    done = subprocess.run(command, env=os.environ | empty, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert report.read_text() == done.stdout
    assert "Logits differ" in done.stdout and "test_kernels: " in done.stdout
    assert done.stdout.partition("== Summary")[2].count(": passed (") == 2


def test_the_stages_run_in_order_of_importance_and_go_on_after_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "describe_card", lambda *_: ["fp8"])
    monkeypatch.setattr(
        gpu_check, "jobs_of", lambda stage, _: [python(f"exit({stage == 'kernels'})")]
    )
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["--report", str(tmp_path / "report")])
    summary = (tmp_path / "report").read_text().partition("== Summary\n")[2]
    assert [line.partition(" (")[0] for line in summary.splitlines()] == [
        "float16: passed",
        "fp8: skipped",
        "kernels: FAILED",
        "int8: passed",
        "int4: passed",
        "tests: passed",
    ]


@pytest.mark.slow
def test_the_report_begins_with_the_gpu_and_the_libraries(monkeypatch, tmp_path):
    for name, value in on_this_card(tmp_path).items():
        monkeypatch.setenv(name, value)
    lines = []
    skipped = gpu_check.describe_card(time.monotonic() + 120, lines.append)
    assert [line.split()[0] for line in lines[:3]] == ["gptj-serve", "torch", "triton"]
    assert "processors" in lines[-3] and skipped == ([] if lines[-1] == "FP8: yes" else ["fp8"])


@pytest.mark.slow
def test_a_job_that_fails_or_runs_late_does_not_pass_and_keeps_its_lines():
    assert verdict(python("print('fine')")) == (PASSED, ["fine"])
    assert verdict(python("exit(1)")) == (FAILED, [])
    assert verdict(python("print('first')\nwhile 1: pass"), 2) == (UNFINISHED, ["first"])
    assert verdict(python("print('FAILED: x')\nwhile 1: pass"), 2)[0] == FAILED
    assert verdict(python("print('never')"), 0) == (UNFINISHED, [])


@pytest.mark.slow
def test_a_tests_traceback_is_printed_before_pytest_ends(tmp_path):
    file = tmp_path / "test_cut_off.py"
    file.write_text(
        "import os, pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_wrong(): raise ValueError('the cause')\n"
        "def test_killed(): os._exit(9)\n"
    )
    [job, *_] = gpu_check.jobs_of("tests", [])
    found, lines = verdict(Job([*job.arguments[:-1], str(file)]))
    assert found == FAILED and any("ValueError: the cause" in line for line in lines)
