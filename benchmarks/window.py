"""Measures how a sliding attention window changes perplexity, with and without attention sinks."""

import argparse
import math
from pathlib import Path

from benchmarks.workloads import read_passages
from serve_app import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path, help="a .jsonl file with a `text` field")
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    text = "\n\n".join(read_passages(args.passages))[: 10 * args.tokens]

    print(f"| Attention | Tokens {args.window} to 2047 | Tokens 2048 to {args.tokens - 1} |")
    print("|---|---|---|")
    for window, sinks in [(None, 0), (args.window, 0), (args.window, 1), (args.window, 4)]:
        llm = LLM(args.model, attention_window=window, attention_sinks=sinks)
        tokens = llm._engine.processor.tokens(text)[: args.tokens]
        logprobs = llm.score(tokens)[0].token_logprobs
        spans = logprobs[args.window : 2048], logprobs[2048:]
        cells = " | ".join(f"{math.exp(-sum(span) / len(span)):.1f}" for span in spans)
        name = f"Window of {window}, first {sinks} kept" if window else "Full, in strides"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
