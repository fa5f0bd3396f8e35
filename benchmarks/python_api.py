"""Measure `LLM` and `AsyncLLM`: concurrent calls against one call, and `LLM` against a commit's.

python -m benchmarks.python_api [--model NAME] [--against COMMIT]

With no model it uses one whose arithmetic is nearly free, which leaves the interface's own cost.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

PROMPTS = 256
PROMPT_TOKENS = 32
TOKENS = range(300, 512)
"""Ordinary tokens in the nearly free model, and in any real one."""
OPTIONS = {"max_tokens": 32, "temperature": 1, "ignore_eos": True}
SETTINGS = {"device": "cpu", "speculate": 0, "kv_cache_tokens": 16384}
ONE_AT_A_TIME = 16
"""The number of prompts in the loads that send each after the last has finished."""


def prompts(count: int) -> list[list[int]]:
    return [random.choices(TOKENS, k=PROMPT_TOKENS) for _ in range(count)]


def rate(run, count: int) -> float:
    """Return the new tokens a second of `run`, which generates from `count` new prompts."""
    given = prompts(count)
    start = time.perf_counter()
    run(given)
    return count * OPTIONS["max_tokens"] / (time.perf_counter() - start)


def serve_rounds(model: str, kind: str) -> None:
    """Load the model, and for each line of standard input print one round's rates as JSON."""
    import serve_app

    llm = getattr(serve_app, kind)(model, **SETTINGS)

    async def concurrently(given: list[list[int]]) -> None:
        await asyncio.gather(*(llm.generate(prompt, **OPTIONS) for prompt in given))

    if kind == "AsyncLLM":
        loads = {
            "concurrent calls": (lambda given: asyncio.run(concurrently(given)), PROMPTS),
            "one call": (lambda given: asyncio.run(llm.generate(given, **OPTIONS)), PROMPTS),
        }
    else:
        loads = {
            "one call": (lambda given: llm.generate(given, **OPTIONS), PROMPTS),
            "lone calls": (
                lambda given: [llm.generate(p, **OPTIONS) for p in given],
                ONE_AT_A_TIME,
            ),
            "lone streams": (
                lambda given: [list(llm.stream(p, **OPTIONS)) for p in given],
                ONE_AT_A_TIME,
            ),
        }
    for _ in sys.stdin:
        print(json.dumps({name: rate(*load) for name, load in loads.items()}), flush=True)


def main() -> None:
    from benchmarks.free_model import write_free_model
    from benchmarks.harness.commits import package_at
    from benchmarks.peers import spread
    from benchmarks.workloads import print_table

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--against", help="another commit of this package")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rates = defaultdict(list)
    with ExitStack() as stack:
        if (model := args.model) is None:
            write_free_model(Path(model := stack.enter_context(tempfile.TemporaryDirectory())))
        root = Path(__file__).parents[1]
        packages = {"AsyncLLM": ("AsyncLLM", root)}
        if args.against:
            packages["LLM"] = ("LLM", root)
            packages[args.against] = ("LLM", stack.enter_context(package_at(args.against)))
        children = {}
        for who, (kind, folder) in packages.items():
            child = subprocess.Popen(
                [sys.executable, "-P", __file__, "--child", model, kind],
                env=os.environ | {"PYTHONPATH": str(folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            children[who] = stack.enter_context(child)
        for number in range(args.rounds + 1):  # The first round warms up, and is not counted.
            for who in reversed(children) if number % 2 else children:
                print(file=children[who].stdin, flush=True)
                for load, found in json.loads(children[who].stdout.readline()).items():
                    rates[who, load] += [found] if number else []

    pairs = [(("AsyncLLM", "concurrent calls"), ("AsyncLLM", "one call"))]
    pairs += [(("LLM", load), (who, load)) for who, load in rates if who == args.against]
    print_table(
        {
            "Load": ", ".join(ours),
            "Tokens/s": round(median(rates[ours])),
            "Against": ", ".join(other),
            "Ratio (range)": spread(
                [a / b for a, b in zip(rates[ours], rates[other], strict=True)]
            ),
        }
        for ours, other in pairs
    )


if __name__ == "__main__":
    serve_rounds(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
