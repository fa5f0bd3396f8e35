"""Check and measure a real GPU in stages, most important first, with no network, files or Ray.

    make gpu-check [ARGS="kernels tests"]

Every line is printed and saved as it comes, so a run that is cut off loses nothing.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GPU_TESTS = ["tests/model/gpu", "tests/model/parallel"]
"""The folders of every test marked `gpu`. Collecting the other folders would need Ray."""
PYTEST = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
NO_TESTS = 5
"""pytest's exit status for a file with no selected tests."""
USUAL_STAGES = ("float16", "fp8", "kernels", "int8", "int4", "tests")
OTHER_STAGES = ("logits", "transformers", "tuned")
SMALL_LOADS = ["--loads", "batch-1", "batch-64"]
SECONDS = 570
"""The default time limit, which leaves room for Python's start and exit within ten minutes."""
MOST_AT_ONCE = 8

PASSED, FAILED, UNFINISHED, SKIPPED = "passed", "FAILED", "out of time", "skipped"
Say = Callable[[str], None]


class Job(NamedTuple):
    """One Python process to run. A stage's jobs run in parallel."""

    arguments: list[str]
    label: str = ""
    passing_statuses: tuple[int, ...] = (0,)


def jobs_of(stage: str, options: argparse.Namespace) -> list[Job]:
    if stage == "tests":
        files = sorted(file for path in GPU_TESTS for file in (ROOT / path).rglob("test_*.py"))
        command = [*PYTEST, "-p", "benchmarks.harness.instant_failures"]
        marked = (file for file in files if "mark.gpu" in file.read_text())
        return [Job([*command, str(file)], f"{file.stem}: ", (0, NO_TESTS)) for file in marked]
    module, *flags = {
        "logits": ["gpu", "--loads"],
        "float16": ["gpu"],
        "fp8": ["gpu", "--quantize", "fp8", "--kv-dtype", "int8"],
        "kernels": ["gpu_kernels"],
        "int8": ["gpu", "--quantize", "int8", *SMALL_LOADS],
        "int4": ["gpu", "--quantize", "int4", *SMALL_LOADS],
        "transformers": ["gpu", "--transformers", *SMALL_LOADS],
        "tuned": ["gpu_tuned"],
    }[stage]
    if module == "gpu":  # The other modules run only on a GPU.
        flags += ["--device", options.device]
    return [Job(["-m", f"benchmarks.{module}", *flags, *["--tiny"] * options.tiny])]


def run_job(job: Job, deadline: float, say: Say) -> str:
    """Run a job and return its verdict. Its own process keeps a fault or leak from later jobs."""
    if time.monotonic() >= deadline:
        return UNFINISHED
    with subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *job.arguments],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        watchdog = threading.Timer(deadline - time.monotonic(), process.kill)
        watchdog.daemon = True
        watchdog.start()
        reported_failure = False
        for line in process.stdout:
            reported_failure |= line.startswith(FAILED)
            say(job.label + line.rstrip())
    watchdog.cancel()
    if process.returncode in job.passing_statuses:
        return PASSED
    return UNFINISHED if time.monotonic() >= deadline and not reported_failure else FAILED


def run_stage(jobs: list[Job], deadline: float, say: Say) -> str:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
        try:
            verdicts = list(pool.map(lambda job: run_job(job, deadline, say), jobs))
        finally:
            pool.shutdown(cancel_futures=True)  # After Ctrl-C, start no more jobs.
    return next(verdict for verdict in (FAILED, UNFINISHED, PASSED) if verdict in verdicts)


def describe_card(deadline: float, say: Say) -> list[str]:
    """Report the GPU and the libraries, and return the stages that this GPU cannot run."""
    lines: list[str] = []
    verdict = run_job(Job(["-m", "benchmarks.harness.this_card"]), deadline, lines.append)
    for line in lines:
        say(line)
    if verdict != PASSED:
        sys.exit('There is no GPU to check. ARGS="--device cpu --tiny" tries the script.')
    return [] if "FP8: yes" in lines else ["fp8"]


def check(options: argparse.Namespace, say: Say) -> bool:
    deadline, stages = time.monotonic() + options.seconds, options.stages or USUAL_STAGES
    skipped = describe_card(deadline, say) if options.device == "cuda" else ["kernels", "tuned"]
    results = []
    for stage in stages:
        say(f"== {stage}")
        started = time.monotonic()
        # A stage that hangs must leave time for the others.
        own = deadline if stage == stages[-1] else min(deadline, started + options.seconds / 2)
        verdict = SKIPPED if stage in skipped else run_stage(jobs_of(stage, options), own, say)
        results.append((verdict, f"{stage}: {verdict} ({time.monotonic() - started:.0f} s)"))
        say(results[-1][1])
    say("\n".join(["== Summary", *(line for _, line in results)]))
    if any(verdict == UNFINISHED for verdict, _ in results):
        say('To finish a stage, run it alone or for longer: ARGS="tests --seconds 1800"')
    return all(verdict in (PASSED, SKIPPED) for verdict, _ in results)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [*USUAL_STAGES, *OTHER_STAGES]
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(known)}; default: the first six")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="time for all the stages")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="use a small model, to try the script")
    options = parser.parse_args(arguments)
    if unknown := [stage for stage in options.stages if stage not in known]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(known)}")

    # Append, so that running one stage again keeps the other stages' results.
    with options.report.open("a", encoding="utf-8") as report:
        one_at_a_time = threading.Lock()

        def say(line: str) -> None:
            with one_at_a_time:
                for stream in (report, sys.stdout):
                    print(line, file=stream, flush=True)

        say(f"==== gpu-check at {time.strftime('%Y-%m-%d %H:%M')}, saved in {options.report}")
        sys.exit(0 if check(options, say) else 1)


if __name__ == "__main__":
    main()
