"""Measures how a step's overhead grows with the batch, and how long a prefill stalls a stream."""

import time
from statistics import median

from benchmarks.harness.engine import TimedEngine
from benchmarks.workloads import Prompts, argument_parser, print_table

STEPS = 9
LONG_PROMPT = 1900


def overhead(timed: TimedEngine, prompts: Prompts, running: int, waiting: int) -> dict:
    """Return a row of median decode step times, with this many running and waiting requests."""
    timed.engine.runner.model.joined = None  # Run layers op by op, to time the products.
    ids = [timed.add((prompts.take(4), 100)) for _ in range(running + waiting)]
    for _ in range(3):
        timed.step()
    samples = []
    for _ in range(STEPS):
        timed.spent.clear()
        timed.step()
        samples.append(timed.spent.copy())
    stats = timed.engine.stats()
    for request_id in ids:
        timed.engine.abort(request_id)
    step = median(s["steps"] for s in samples)
    outside = median(s["steps"] - s["products"] for s in samples)
    return {
        "Running": stats.running,
        "Waiting": stats.waiting,
        "Step, ms": f"{step * 1e3:.1f}",
        "Outside products, ms": f"{outside * 1e3:.1f}",
        "Outside the model, ms": f"{median(s['steps'] - s['model'] for s in samples) * 1e3:.1f}",
        "Share outside products": f"{outside / step:.1%}",
    }


def stall(timed: TimedEngine, prompts: Prompts) -> dict:
    stream = timed.add((prompts.take(32), 100))
    timed.step()
    long = timed.add((prompts.take(LONG_PROMPT), 1))
    start = previous = time.perf_counter()
    gaps, steps, answered = [], 0, set()
    while long not in answered:
        answered = {event.request_id for event in timed.step()}
        now, steps = time.perf_counter(), steps + 1
        if stream in answered:
            gaps.append(now - previous)
            previous = now
    timed.engine.abort(stream)
    return {
        f"{LONG_PROMPT}-token prompt, s": f"{now - start:.2f}",
        "Chunks": steps,
        "Stream's tokens meanwhile": len(gaps),
        "Its longest wait, s": f"{max(gaps, default=now - start):.2f}",
    }


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    timed = TimedEngine(arguments.model, speculate=0, max_batch_size=120, kv_cache_tokens=8192)
    prompts = Prompts(arguments.text, timed.engine.info.tokenizer_json)
    timed.warm_up(prompts)
    print_table(overhead(timed, prompts, *load) for load in [(12, 0), (120, 0), (120, 1080)])
    print_table([stall(timed, prompts)])


if __name__ == "__main__":
    main()
