"""Perplexity, last-word accuracy and divergence at each precision, against float32."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.workloads import argument_parser, print_table, read_passages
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
    """Only the layers, by ggml's own code. All else stays exact, which flatters Q4_0."""
    from gguf import GGMLQuantizationType, dequantize, quantize

    def rounded(matrix: Matrix) -> Matrix:
        blocks = quantize(matrix.weight.numpy(), kind := GGMLQuantizationType.Q4_0)
        return replace(matrix, weight=torch.from_numpy(dequantize(blocks, kind)))

    if not isinstance(part, Layer):
        return part
    return replace(part, expand=rounded(part.expand), contract=rounded(part.contract))


def predictions(name: str, model: str, passages: list[str]) -> Iterator[tuple]:
    """Each passage's log-probabilities, the tokens they predict, and how many its last word has."""
    given = PRECISIONS.get(name, {"model": name})
    info, parts = prepare(EngineSettings(**{"model": model, "kv_cache_tokens": 4096} | given))
    engine = build_engine(info, map(as_q4_0, parts) if name == "Q4_0" else parts)
    for passage in passages:
        request = engine.processor.request(passage, Options(max_tokens=0), return_logits=True)
        engine.add(request)
        events = []
        while engine.busy:
            events += engine.step()
        word = engine.processor.tokenizer.encode(" " + passage.rpartition(" ")[2])
        scores = torch.from_numpy(events[-1].prompt_logits[:-1]).log_softmax(1)
        yield scores, torch.tensor(request.prompt[1:]), len(word)


def figures(found: Iterator[tuple], exact: list[tuple]) -> dict[str, float]:
    losses, divergences, word_losses, right = [], [], [], []
    for (scores, tokens, word), (reference, *_) in zip(found, exact, strict=True):
        losses.append(-scores.gather(1, tokens[:, None]))
        divergences.append((reference.exp() * (reference - scores)).sum(1))
        word_losses.append(losses[-1][-word:].sum())
        right.append((scores.argmax(1) == tokens)[-word:].all())
    return {
        "perplexity": float(torch.cat(losses).mean().exp()),
        "divergence": float(torch.cat(divergences).mean()),
        "word": float(torch.stack(word_losses).mean().exp()),
        "right": float(torch.stack(right).float().mean()),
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
    exact = list(predictions("float32", arguments.model, passages))
    results = {"float32": figures(iter(exact), exact)}
    for name in arguments.precisions:
        gc.collect()
        results[name] = figures(predictions(name, arguments.model, passages), exact)
        print(name, results[name], file=sys.stderr)
    print(f"{len(passages)} passages")
    print_table(
        {
            "Precision": name,
            "Perplexity": f"{own['perplexity']:.3f}",
            "Against float32": f"{own['perplexity'] / results['float32']['perplexity'] - 1:+.2%}",
            "KL": f"{own['divergence']:.4f}",
            "Last word's perplexity": f"{own['word']:.2f}",
            "Last word right": f"{own['right']:.1%}",
        }
        for name, own in results.items()
    )


if __name__ == "__main__":
    main()
