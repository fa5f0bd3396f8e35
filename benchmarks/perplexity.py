"""Compares each precision, and ggml's Q4_0, with float32: perplexity, KL and last-word accuracy."""

import gc
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer

from benchmarks.workloads import argument_parser, print_table, read_passages
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.evaluation.scores import Comparison, Text
from serve_app.loading import build_engine, prepare
from serve_app.model.weights import Layer, Matrix, Part
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings

PRECISIONS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
    "int8-cache": {"kv_dtype": "int8"},
    "fp8": {"quantize": "fp8"},
    "Q4_0": {"dtype": "float32"},
    "int4": {"quantize": "int4"},
}


def as_q4_0(part: Part) -> Part:
    """Round a layer to Q4_0 with ggml's own code. Other parts stay exact, which flatters Q4_0."""
    from gguf import GGMLQuantizationType, dequantize, quantize

    def rounded(matrix: Matrix) -> Matrix:
        blocks = quantize(matrix.weight.numpy(), kind := GGMLQuantizationType.Q4_0)
        return replace(matrix, weight=torch.from_numpy(dequantize(blocks, kind)))

    if not isinstance(part, Layer):
        return part
    return replace(part, expand=rounded(part.expand), contract=rounded(part.contract))


def measure(name: str, model: str, comparison: Comparison, word_lengths: list[int]) -> dict:
    given = PRECISIONS.get(name, {"model": name})
    info, parts = prepare(EngineSettings(**{"model": model, "kv_cache_tokens": 4096} | given))
    engine = build_engine(info, map(as_q4_0, parts) if name == "Q4_0" else parts)
    quality = comparison.add_engine(engine, Options())
    passages = list(zip(comparison.texts, *comparison.latest, word_lengths, strict=True))
    losses = [-logprobs[-n:].sum() for _, logprobs, _, n in passages]
    right = [top[-n:].tolist() == text.tokens[-n:] for text, _, top, n in passages]
    change = quality.perplexity_ratio
    return {
        "Precision": name,
        "Perplexity": f"{quality.perplexity.value:.3f}",
        "Against float32": f"{change.value - 1:+.2%}" if change else "",
        "KL": f"{quality.kl:.4f}" if change else "",
        "Last word's perplexity": f"{np.exp(np.mean(losses)):.2f}",
        "Last word right": f"{np.mean(right):.1%}",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--passages", type=int, default=200)
    parser.add_argument(
        "--precisions",
        nargs="+",
        default=list(PRECISIONS)[1:],
        help=f"any of {', '.join(PRECISIONS)}, or folders that `gptj convert --quantize` wrote",
    )
    arguments = parser.parse_args()
    passages = read_passages(arguments.text)[: arguments.passages]
    encode = Tokenizer.from_str(open_checkpoint(arguments.model).tokenizer_json).encode
    texts = [Text(ids[1:], ids[:1]) for ids in (encode(passage).ids for passage in passages)]
    word_lengths = [len(encode(" " + passage.rpartition(" ")[2])) for passage in passages]
    rows = []
    with closing(Comparison(texts, sys.maxsize)) as comparison:
        for name in ["float32", *arguments.precisions]:
            rows.append(measure(name, arguments.model, comparison, word_lengths))
            print(rows[-1], file=sys.stderr)
            gc.collect()
    print(f"{len(passages)} passages")
    print_table(rows)


if __name__ == "__main__":
    main()
