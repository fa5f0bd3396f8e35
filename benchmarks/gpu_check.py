"""All that should be run on a card, within eight minutes and with no network, files or Ray.

    make gpu-check [ARGS="--quantize int8"]

Arguments go to `benchmarks.gpu`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SECONDS = 465
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = ["tests/model/gpu", "tests/model/parallel"]
"""Every test marked `gpu` is in these, and collecting the others needs Ray."""


class Stage(NamedTuple):
    name: str
    arguments: list[str]
    seconds: float
    reported_lines: int = 1
    required: bool = True


def stages(arguments: list[str]) -> list[Stage]:
    tests = [*PYTEST, *GPU_TESTS, "-m"]
    return [
        Stage("Tests of the engine", [*tests, "gpu and slow"], SECONDS / 2),
        Stage("Benchmark", ["-m", "benchmarks.gpu", *arguments], SECONDS, reported_lines=10),
        Stage(
            "Kernel tests, in the time left", [*tests, "gpu and not slow"], SECONDS, required=False
        ),
    ]


def run(stage: Stage, seconds: float) -> tuple[bool, list[str]]:
    """Whether it counts as passed, and its part of the report."""
    print(f"== {stage.name}", flush=True)
    started = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-u", *stage.arguments],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=max(min(seconds, stage.seconds), 0),
        )
        output, passed = done.stdout, done.returncode == 0
        verdict = "passed" if passed else "FAILED"
    except subprocess.TimeoutExpired as late:
        output, passed, verdict = late.stdout or b"", not stage.required, "out of time"
    text = output.decode(errors="replace")
    print(text, flush=True)
    ending = [f"  {line}" for line in text.splitlines() if line][-stage.reported_lines :]
    return passed, [f"{stage.name}: {verdict} ({time.monotonic() - started:.0f} s)", *ending]


def main(arguments: list[str]) -> None:
    deadline = time.monotonic() + SECONDS
    if "cpu" not in arguments:
        # In a process of its own, so that this one holds none of the card's memory.
        probe = "from serve_app.model.machine import nvidia; raise SystemExit(nvidia.gpu_fault())"
        if subprocess.run([sys.executable, "-c", probe], cwd=Path(__file__).parents[1]).returncode:
            sys.exit('There is no GPU to check. ARGS="--device cpu --tiny" tries the script.')
    results = [run(stage, deadline - time.monotonic()) for stage in stages(arguments)]
    print("== Report", *(line for _, lines in results for line in lines), sep="\n")
    sys.exit(0 if all(passed for passed, _ in results) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
