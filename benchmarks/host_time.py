"""The host's time for a decode step of GPT-J-6B, beside another commit's in the same run.

    python -m benchmarks.host_time [COMMIT]

Both run their real GPU path on the simulated card, whose own time is taken off. What is left is
Python, numpy and torch's dispatch. A real driver adds a few microseconds for each launch.
"""

import gc
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from statistics import median

from benchmarks.harness.commits import package_at
from benchmarks.workloads import print_table

ROOT = Path(__file__).parents[1]
RELEASE = "f475959"
SAMPLED = {"temperature": 1, "stream": True}
CASES = {
    "64 sequences": (64, 128, SAMPLED),
    "1,024 sequences": (1024, 128, SAMPLED),
    "32 requests x 4 beams": (32, 900, {"num_beams": 4, "ignore_eos": False}),
}
ROUNDS, STEPS = 5, 32
"""Twice as many steps as a block has tokens, so that each round fills its share of blocks."""


def compare(commit: str) -> None:
    with ExitStack() as stack:
        other = stack.enter_context(package_at(commit))
        workers = [stack.enter_context(_worker(folder)) for folder in (ROOT, other)]
        rows = []
        for case in CASES:
            rounds = [[_ask(worker, case) for worker in workers] for _ in range(ROUNDS)]
            ours, theirs = (median(column) for column in zip(*rounds, strict=True))
            ratios = [a / b for a, b in rounds]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append(
                {
                    "The host's time a step": case,
                    "ms": f"{1000 * ours:.2f}",
                    f"{commit}, ms": f"{1000 * theirs:.2f}",
                    "Ratio (range)": f"{median(ratios):.2f} ({spread})",
                }
            )
    print_table(rows)


def _worker(folder) -> subprocess.Popen:
    """`serve_app` comes from its working folder, and all else from this one."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from benchmarks.host_time import {answer.__name__} as a; a()"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: subprocess.Popen, case: str) -> float:
    print(case, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def _rename_as_today() -> None:
    """Give the release's package the names that the harness uses."""
    if not Path("serve_app/protocol/card.py").exists():
        return
    from serve_app.engine.engine import Engine
    from serve_app.protocol import card, messages

    sys.modules["serve_app.protocol.model_info"] = card
    card.ModelInfo, card.AdapterInfo = card.ModelCard, card.AdapterCard
    messages.Output = messages.Event
    Engine.info, Engine.processor = property(attrgetter("card")), property(attrgetter("intake"))


def answer() -> None:
    """For each case named on standard input, print the mean seconds of a step."""
    from tests.support import card as simulated

    simulated.install()
    _rename_as_today()
    from benchmarks.gpu_loads import add_requests, steps
    from benchmarks.harness.shapes_only import engine_of_shapes
    from serve_app.cluster.process import calm_garbage_collector
    from serve_app.model.config import GPTJ_6B

    card = simulated.card
    card.become("H100", processors=None)
    engine = engine_of_shapes(GPTJ_6B, max_batch_size=1024, kv_dtype="int8")
    gc.collect()
    calm_garbage_collector()

    def run_steps(count: int) -> None:
        """Steps of the device. One that is not overlapped takes two calls of `step`."""
        last = engine._totals["steps"] + count
        while engine._totals["steps"] < last:
            engine.step()

    for line in sys.stdin:
        requests, prompt, options = CASES[line.strip()]
        # The first requests decode while the last ones' prompts are read.
        ramp = 2 * requests * prompt // engine.capacity.step_tokens + 4
        add_requests(engine, [(prompt, ramp + STEPS + 2)] * requests, **options)
        run_steps(ramp)
        assert engine.stats().batch_size == requests * options.get("num_beams", 1)
        start = time.perf_counter() - card.simulating.seconds
        run_steps(STEPS)
        spent = time.perf_counter() - card.simulating.seconds - start
        for _ in steps(engine):
            pass
        print(spent / STEPS, flush=True)


if __name__ == "__main__":
    compare(sys.argv[1] if len(sys.argv) > 1 else RELEASE)
