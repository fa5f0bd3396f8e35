"""Measures the host's time for a decode step of GPT-J-6B.

    python -m benchmarks.host_time

It runs the real GPU path on the simulated GPU, and subtracts the simulation's own time. What is
left is Python, numpy and torch's dispatch. A real driver adds a few microseconds for each launch.
"""

import gc
import time
from statistics import median

import torch

from benchmarks.gpu_loads import add_requests, steps
from benchmarks.harness.shapes_only import engine_of_shapes
from benchmarks.workloads import print_table
from serve_app.cluster.process import calm_garbage_collector
from serve_app.model.config import GPTJ_6B
from tests.support import card as simulated

SAMPLED = {"temperature": 1, "stream": True}
CASES = {
    "64 sequences": (64, 128, SAMPLED),
    "1,024 sequences": (1024, 128, SAMPLED),
    "32 requests x 4 beams": (32, 900, {"num_beams": 4, "ignore_eos": False}),
}
ROUNDS, STEPS = 5, 32
"""STEPS is two KV blocks' worth of tokens, so each round includes its share of new blocks."""


def run_steps(engine, count: int) -> None:
    """Run `count` steps on the device. A step that is not overlapped takes two calls of `step`."""
    last = engine._totals["steps"] + count
    while engine._totals["steps"] < last:
        engine.step()


def seconds_a_step(engine, requests: int, prompt: int, options: dict) -> float:
    # Ramp up: the first requests already decode while the last are still in prefill.
    ramp = 2 * requests * prompt // engine.capacity.step_tokens + 4
    add_requests(engine, [(prompt, ramp + STEPS + 2)] * requests, **options)
    run_steps(engine, ramp)
    assert engine.stats().batch_size == requests * options.get("num_beams", 1)
    start = time.perf_counter() - simulated.card.simulating.seconds
    run_steps(engine, STEPS)
    spent = time.perf_counter() - simulated.card.simulating.seconds - start
    for _ in steps(engine):
        pass
    return spent / STEPS


def measure(engine, case: str) -> dict[str, str]:
    rounds = [1000 * seconds_a_step(engine, *CASES[case]) for _ in range(ROUNDS)]
    spread = f"{min(rounds):.2f} to {max(rounds):.2f}"
    return {"A decode step of": case, "The host's time, ms": f"{median(rounds):.2f} ({spread})"}


def main() -> None:
    torch.set_num_threads(1)
    simulated.install()
    simulated.card.become("H100", processors=None)
    engine = engine_of_shapes(GPTJ_6B, max_batch_size=1024, kv_dtype="int8")
    gc.collect()
    calm_garbage_collector()
    print_table(measure(engine, case) for case in CASES)


if __name__ == "__main__":
    main()
