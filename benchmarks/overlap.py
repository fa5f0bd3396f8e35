"""Measure how busy the real server keeps a simulated GPU, with and without overlapping steps.

python -m benchmarks.overlap
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from benchmarks.free_model import write_free_model
from benchmarks.harness import timed_device
from benchmarks.harness.closed_loop import run_closed_loop
from benchmarks.harness.server import running_server
from benchmarks.serving_path import LOADS, SETTINGS
from benchmarks.workloads import print_table

RAMP_SECONDS = 1


def measure(model: str, milliseconds: float, overlap: bool, seconds: float) -> dict[str, object]:
    env, rounds = timed_device.server_env(milliseconds / 1000, overlap), []
    with running_server(model=model, env=env, **SETTINGS) as server:
        for _ in range(3):
            start = time.monotonic()
            run_closed_loop(server.url, LOADS["streamed"], seconds)
            lines = Path(server.env["HOME"], timed_device.JOURNAL).read_text().splitlines()
            steps = [tuple(map(float, line.split())) for line in lines]
            steps = [step for step in steps if RAMP_SECONDS < step[0] - start < seconds]
            busy = (len(steps) - 1) * milliseconds / 1000 / (steps[-1][0] - steps[0][0])
            rounds.append((busy, mean(batch for _, batch in steps)))
    shares, batches = zip(*rounds, strict=True)
    return {
        "Step, ms": f"{milliseconds:g}",
        "Overlap": "yes" if overlap else "no",
        "Device busy (range)": f"{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})",
        "Mean batch": round(mean(batches)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", nargs="+", type=float, default=[20, 7], help="step times, in ms")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        write_free_model(Path(model))
        cases = [(step, overlap) for step in args.steps for overlap in (True, False)]
        print_table([measure(model, *case, args.seconds) for case in cases])


if __name__ == "__main__":
    main()
