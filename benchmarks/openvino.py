"""Compares this server with OpenVINO GenAI in each precision, over HTTP in one run. Needs Linux."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.bounds import Bounds
from benchmarks.harness import contenders
from benchmarks.peers import KV_TOKENS, SETTINGS, Results, spread
from benchmarks.workloads import (
    SUMMARIES,
    WARM_UP,
    WORKLOADS,
    Prompts,
    Workload,
    argument_parser,
    mixed,
    print_table,
)
from serve_app.checkpoints.checkpoint import open_checkpoint

EXPORTS = {"bfloat16": "fp16", "int8": "int8", "int4": "int4"}
LOADS = {
    "single": WORKLOADS["single"],
    "mixed": mixed(16),
    "long": Workload([(1900, 64)] * 2),
    "summaries": SUMMARIES,
}


def compete(arguments, precision: str, prompts: Prompts, bounds: Bounds, results: Results) -> None:
    quantize = "none" if precision == "bfloat16" else precision
    exported = arguments.exports / EXPORTS[precision]
    starts = {
        precision: contenders.ours(arguments.model, **SETTINGS, quantize=quantize),
        f"OpenVINO {precision}": contenders.openvino(exported, arguments.venv, KV_TOKENS),
    }
    with ExitStack() as stack:
        servers = {}
        for name, start in starts.items():
            servers[name] = stack.enter_context(start)
            servers[name].run(prompts.asks(WARM_UP))
        for number in range(arguments.rounds):
            bounds.measure()
            for workload in arguments.workloads:
                load = LOADS[workload]
                asks = prompts.asks(load)
                options = {"num_beams": load.beams, "stream": False} if load.beams > 1 else {}
                for name in reversed(servers) if number % 2 else servers:
                    results.record(workload, name, servers[name].run(asks, **options))
        results.memory |= {name: server.peak_memory for name, server in servers.items()}


def read_shares(precisions: list[str], results: Results, bounds: Bounds) -> Iterator[dict]:
    """Yield the rate of `single` as a share of the bound from its own round's bandwidth."""
    reads = iter(bounds.reads)
    for precision in precisions:
        shares = [
            timing.rate / replace(bounds, bytes_read=next(reads)).rate(LOADS["single"], precision)
            for timing in results.timings["single", precision]
        ]
        yield {"Precision": precision, "single, of its round's bound (range)": spread(shares)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--venv", type=Path, required=True, help="an environment with openvino-genai and aiohttp"
    )
    parser.add_argument(
        "--exports", type=Path, required=True, help="a folder with the exports fp16, int8 and int4"
    )
    parser.add_argument("--precisions", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    parser.add_argument("--workloads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkpoint, results = open_checkpoint(arguments.model), Results()
    prompts, bounds = Prompts(arguments.text, checkpoint.tokenizer_json), Bounds(checkpoint.config)
    for precision in arguments.precisions:
        compete(arguments, precision, prompts, bounds, results)

    def row(precision: str, workload: str) -> dict:
        rate, peer = results.rate(workload, precision), f"OpenVINO {precision}"
        share = rate / bounds.rate(LOADS[workload], precision)
        return {
            "Precision": precision,
            "Workload": workload,
            "Tokens/s (of the bound)": f"{rate:.1f} ({share:.0%})",
            "OpenVINO's": f"{results.rate(workload, peer):.1f}",
            "Ratio (range)": spread(results.ratios(workload, precision, peer)),
        }

    print_table(
        row(one, workload) for one in arguments.precisions for workload in arguments.workloads
    )
    if "single" in arguments.workloads:
        print_table(read_shares(arguments.precisions, results, bounds))
    print_table(
        {"Server": name, "Peak memory, GB": f"{size / 1e9:.1f}"}
        for name, size in results.memory.items()
    )
    print(bounds.describe())


if __name__ == "__main__":
    main()
