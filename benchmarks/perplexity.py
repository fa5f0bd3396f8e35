"""Perplexity and last-token accuracy at each precision, against float32."""

import math

from benchmarks.workloads import argument_parser, print_table, read_passages
from serve_app import LLM

PRECISIONS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
}


def evaluate(model: str, passages: list[str], **settings) -> tuple[float, float, float]:
    """Perplexity of all tokens and of last tokens, and how often the last was the likeliest."""
    llm = LLM(model, kv_cache_tokens=4096, **settings)
    outputs = llm.generate(passages, max_tokens=0, prompt_logprobs=True, logprobs=1)
    scores = [output.prompt_logprobs for output in outputs if output.prompt_logprobs]
    every, last = [score for own in scores for score in own], [own[-1] for own in scores]
    whole, final = (
        math.exp(-sum(s.logprob for s in group) / len(group)) for group in (every, last)
    )
    return whole, final, sum(score.token == score.top[0][0] for score in last) / len(last)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--passages", type=int, default=200)
    others = [name for name in PRECISIONS if name != "float32"]
    parser.add_argument("--precisions", nargs="+", choices=others, default=others)
    arguments = parser.parse_args()
    passages = read_passages(arguments.text)[: arguments.passages]
    results = {
        name: evaluate(arguments.model, passages, **PRECISIONS[name])
        for name in ["float32", *arguments.precisions]
    }
    print(f"{len(passages)} passages")
    print_table(
        {
            "Precision": name,
            "Perplexity": f"{whole:.3f}",
            "Against float32": f"{whole / results['float32'][0] - 1:+.2%}",
            "Last token's perplexity": f"{final:.3f}",
            "Last token right": f"{right:.1%}",
        }
        for name, (whole, final, right) in results.items()
    )


if __name__ == "__main__":
    main()
