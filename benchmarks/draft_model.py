"""Compares the server with and without a draft model, over HTTP in one run. Needs Linux."""

from contextlib import ExitStack

from benchmarks.harness import contenders
from benchmarks.peers import KV_TOKENS, Results, spread
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, argument_parser, mixed, print_table
from serve_app.checkpoints.checkpoint import open_checkpoint

LOADS = {"single": WORKLOADS["single"], "mixed": mixed(16)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--draft", required=True, help="a small model with the same tokenizer")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    prompts = Prompts(arguments.text, open_checkpoint(arguments.model).tokenizer_json)
    common = {"device": "cpu", "quantize": arguments.quantize, "kv_cache_tokens": KV_TOKENS}
    results, servers = Results(), {}
    with ExitStack() as stack:
        # Both servers also draft by prompt lookup, which is the default.
        for name, settings in {"with": {"draft_model": arguments.draft}, "without": {}}.items():
            servers[name] = stack.enter_context(
                contenders.ours(arguments.model, **common, **settings)
            )
            servers[name].run(prompts.asks(WARM_UP))
        for number in range(arguments.rounds):
            for workload, load in LOADS.items():
                asks = prompts.asks(load)
                for name in reversed(servers) if number % 2 else servers:
                    timing = servers[name].run(asks, temperature=arguments.temperature, seed=number)
                    results.record(workload, name, timing)
    print_table(
        {
            "Workload": workload,
            "Tokens/s": f"{results.rate(workload, 'with'):.1f}",
            "With no draft model": f"{results.rate(workload, 'without'):.1f}",
            "Ratio (range)": spread(results.ratios(workload, "with", "without")),
        }
        for workload in LOADS
    )


if __name__ == "__main__":
    main()
