"""Compares our int4 and int8 with llama.cpp's Q4_0 and Q8_0, over HTTP in one run. Needs Linux."""

import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.bounds import Bounds
from benchmarks.harness import contenders
from benchmarks.peers import Results, spread
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, argument_parser, mixed, print_table
from serve_app.checkpoints.checkpoint import open_checkpoint

PAIRS = {"int4": "Q4_0", "int8": "Q8_0"}
SLOTS, KV_TOKENS = 16, 8192
LOADS = {"single": WORKLOADS["single"], "mixed": mixed(SLOTS)}


def compete(arguments, scheme: str, prompts: Prompts, bounds: Bounds, results: Results) -> list:
    """Run both servers in one precision. Return a table row of start time and memory for each."""
    peer, rows, servers = PAIRS[scheme], {}, {}
    gguf = arguments.ggufs / f"{peer}.gguf"
    starts = {
        scheme: contenders.ours(arguments.model, device="cpu", speculate=0, quantize=scheme),
        peer: contenders.llama_cpp(arguments.server, gguf, SLOTS, KV_TOKENS),
    }
    with ExitStack() as stack:
        for name, start in starts.items():
            began = time.monotonic()
            servers[name] = stack.enter_context(start)
            rows[name] = {"Server": name, "Start, s": f"{time.monotonic() - began:.0f}"}
            servers[name].run(prompts.asks(WARM_UP))
        for workload, load in LOADS.items():
            for number in range(arguments.rounds):
                bounds.measure()
                asks = prompts.asks(load)
                for name in reversed(servers) if number % 2 else servers:
                    results.record(workload, name, servers[name].run(asks))
            for name, server in servers.items():
                rows[name][f"Peak on {workload}, GB"] = f"{server.peak_memory / 1e9:.2f}"
    weights = {scheme: bounds.config.weight_bytes(2, scheme), peer: gguf.stat().st_size}
    return [row | {"Weights, GB": f"{weights[name] / 1e9:.2f}"} for name, row in rows.items()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--server", type=Path, required=True, help="a native llama-server build")
    parser.add_argument(
        "--ggufs", type=Path, required=True, help="a folder with Q4_0.gguf and Q8_0.gguf"
    )
    parser.add_argument("--precisions", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkpoint, results = open_checkpoint(arguments.model), Results()
    prompts, bounds = Prompts(arguments.text, checkpoint.tokenizer_json), Bounds(checkpoint.config)
    sizes = [compete(arguments, one, prompts, bounds, results) for one in arguments.precisions]

    def rate(workload: str, name: str, scheme: str) -> str:
        found = results.rate(workload, name)
        return f"{found:.1f} ({found / bounds.rate(LOADS[workload], scheme):.0%})"

    print_table(
        {
            "Workload": workload,
            "Precision": f"{scheme} against {PAIRS[scheme]}",
            "Ours, tokens/s (of the bound)": rate(workload, scheme, scheme),
            "llama.cpp": rate(workload, PAIRS[scheme], scheme),
            "Ratio": spread(results.ratios(workload, scheme, PAIRS[scheme])),
        }
        for scheme in arguments.precisions
        for workload in LOADS
    )
    print_table(row for rows in sizes for row in rows)
    print(bounds.describe())


if __name__ == "__main__":
    main()
