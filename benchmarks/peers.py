"""Compares this server with vLLM and transformers, over HTTP in one run. Needs Linux."""

import argparse
import math
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.bounds import Bounds
from benchmarks.harness import contenders
from benchmarks.harness.engine import TimedEngine
from benchmarks.workloads import (
    WARM_UP,
    WORKLOADS,
    Prompts,
    Timing,
    argument_parser,
    print_table,
)
from serve_app.checkpoints.checkpoint import open_checkpoint

OURS = {"bfloat16": {}, "int8": {"quantize": "int8"}}
SHORT_LIST = ("single", "mixed")
"""The only workloads that transformers, which is slow, and the bare engine run."""
KV_TOKENS = 9216
"""A KV cache size that holds all the requests of any workload at once."""
BYTES = {"bfloat16": 2, "float32": 4}
SETTINGS = {"dtype": "bfloat16", "device": "cpu", "speculate": 0, "kv_cache_tokens": KV_TOKENS}


@dataclass
class Results:
    timings: dict[tuple[str, str], list[Timing]] = field(default_factory=lambda: defaultdict(list))
    outside_products: dict[tuple[str, str], list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )
    memory: dict[str, int] = field(default_factory=dict)

    def record(self, workload: str, name: str, timing: Timing) -> None:
        self.timings[workload, name].append(timing)
        print(f"{workload}, {name}: {timing.rate:.1f} tokens/s", file=sys.stderr, flush=True)

    def rate(self, workload: str, name: str) -> float:
        return median(timing.rate for timing in self.timings[workload, name])

    def ratios(self, workload: str, name: str, other: str) -> list[float]:
        """Return the ratio of two servers' rates in each round, as the machine's speed drifts."""
        pairs = zip(*(self.timings.get((workload, n), []) for n in (name, other)), strict=False)
        return [one.rate / another.rate for one, another in pairs]


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vLLM's CPU build")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--against", help="a commit of this server to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers-rounds", type=int, default=1)
    parser.add_argument("--engine-rounds", type=int, default=3, help="rounds of the bare engine")
    parser.add_argument(
        "--peer-dtype",
        choices=BYTES,
        default="bfloat16",
        help="float32 is fairer to the peers where torch has no fast bfloat16, as on AVX2",
    )
    return parser.parse_args()


def compete(arguments: argparse.Namespace, prompts: Prompts, bounds: Bounds) -> Results:
    model, results = arguments.model, Results()
    with ExitStack() as ours, ExitStack() as peers:
        servers = {}
        for name in arguments.precisions:
            servers[name] = ours.enter_context(contenders.ours(model, **SETTINGS, **OURS[name]))
            servers[name].run(prompts.asks(WARM_UP))
            if commit := arguments.against:
                earlier = contenders.ours_at(commit, model, **SETTINGS, **OURS[name])
                servers[f"{name} at {commit}"] = server = peers.enter_context(earlier)
                server.run(prompts.asks(WARM_UP))
        if arguments.vllm:
            dtype = arguments.peer_dtype
            gib = math.ceil(KV_TOKENS * bounds.config.kv_bytes_per_token(BYTES[dtype]) / 2**30)
            servers["vLLM"] = peers.enter_context(
                contenders.vllm(model, arguments.vllm, dtype, gib)
            )
            servers["vLLM"].run(prompts.asks(WARM_UP))
        for number in range(arguments.rounds):
            bounds.measure()
            for workload in arguments.workloads:
                asks = prompts.asks(WORKLOADS[workload])
                for name in reversed(servers) if number % 2 else servers:
                    results.record(workload, name, servers[name].run(asks))
        results.memory = {name: server.peak_memory for name, server in servers.items()}
        peers.close()  # Free memory for an engine in this process.
        for name in arguments.precisions if arguments.engine_rounds else ():
            add_engine_alone(arguments, prompts, results, name, servers[name])
    return results


def add_engine_alone(
    arguments: argparse.Namespace,
    prompts: Prompts,
    results: Results,
    name: str,
    server: contenders.Contender,
) -> None:
    engine = TimedEngine(arguments.model, **SETTINGS, **OURS[name])
    engine.warm_up(prompts)
    for _ in range(arguments.engine_rounds):
        for workload in (w for w in arguments.workloads if w in SHORT_LIST):
            asks = prompts.asks(WORKLOADS[workload])
            results.record(workload, f"{name}, served", server.run(asks))
            results.record(workload, f"{name}, engine alone", engine.run(asks))
            share = engine.share_outside_products(prompts.asks(WORKLOADS[workload]))
            results.outside_products[workload, name].append(share)


def add_transformers(arguments: argparse.Namespace, prompts: Prompts, results: Results) -> None:
    with contenders.transformers(arguments.model, arguments.peer_dtype) as server:
        server.run(prompts.asks(WARM_UP))
        for _ in range(arguments.transformers_rounds):
            for workload in (w for w in arguments.workloads if w in SHORT_LIST):
                timing = server.run(prompts.asks(WORKLOADS[workload]))
                results.record(workload, "transformers", timing)
        results.memory["transformers"] = server.peak_memory


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def _percentiles(rounds: list[list[float]], unit: float, digits: int) -> str:
    if not all(rounds):
        return ""
    p50, p99 = np.median([np.percentile(values, [50, 99]) for values in rounds], axis=0) / unit
    return f"{p50:.{digits}f} / {p99:.{digits}f}"


def report(results: Results, bounds: Bounds, commit: str | None) -> None:
    print_table(
        {
            "Workload": workload,
            "Server": f"ours, {name}" if name in OURS else name,
            "Tokens/s": f"{results.rate(workload, name):.1f}",
            "Against vLLM": spread(results.ratios(workload, name, "vLLM")) if name in OURS else "",
            "Against the commit": spread(results.ratios(workload, name, f"{name} at {commit}")),
            "Of the bound": format(
                results.rate(workload, name)
                / bounds.rate(
                    WORKLOADS[workload], "int8" if name.startswith("int8") else "bfloat16"
                ),
                ".0%",
            ),
            "First token, s (p50 / p99)": _percentiles([t.first_token for t in timings], 1, 2),
            "Per token, ms (p50 / p99)": _percentiles([t.per_token for t in timings], 1e-3, 0),
        }
        for workload in WORKLOADS
        for name in results.memory
        if (timings := results.timings.get((workload, name)))
    )
    print_table(
        {
            "Workload": workload,
            "Precision": name,
            "Engine alone, tokens/s": f"{results.rate(workload, f'{name}, engine alone'):.1f}",
            "HTTP against it": spread(
                results.ratios(workload, f"{name}, served", f"{name}, engine alone")
            ),
            "Step outside products": f"{median(shares):.1%}",
        }
        for (workload, name), shares in results.outside_products.items()
    )
    print_table(
        {"Server": name, "Peak memory, GB": f"{size / 1e9:.1f}"}
        for name, size in results.memory.items()
    )
    print(bounds.describe())


def main() -> None:
    arguments = parse_arguments()
    checkpoint = open_checkpoint(arguments.model)
    prompts, bounds = Prompts(arguments.text, checkpoint.tokenizer_json), Bounds(checkpoint.config)
    results = compete(arguments, prompts, bounds)
    try:
        if arguments.transformers_rounds:
            add_transformers(arguments, prompts, results)
    finally:
        report(results, bounds, arguments.against)


if __name__ == "__main__":
    main()
