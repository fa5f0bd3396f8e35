"""Compares `LLM.embed` with sentence-transformers on passages of mixed length, in one process."""

import random
import sys
import time
from statistics import median

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from benchmarks.peers import spread
from benchmarks.workloads import Prompts, argument_parser, print_table
from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint

OURS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
}
SHORTEST, LONGEST = 16, 256
THEIRS = "sentence-transformers"


def their_model(model: str, dtype: str) -> SentenceTransformer:
    """Load the model in sentence-transformers, with the pooling that we use for a plain GPT-J."""
    trunk = modules.Transformer(model, model_kwargs={"dtype": getattr(torch, dtype)})
    trunk.tokenizer.pad_token = trunk.tokenizer.eos_token
    pooling = modules.Pooling(trunk.auto_model.config.hidden_size, "weightedmean")
    return SentenceTransformer(modules=[trunk, pooling, modules.Normalize()], device="cpu")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--passages", type=int, default=64)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    theirs = their_model(arguments.model, arguments.dtype)
    embedders = {THEIRS: theirs.encode} | {
        name: LLM(arguments.model, device="cpu", kv_cache_tokens=4096, **OURS[name]).embed
        for name in (arguments.dtype, "int8")
    }
    prompts = Prompts(arguments.text, open_checkpoint(arguments.model).tokenizer_json)
    draw = random.Random(0).randint
    rates = {name: [] for name in embedders}
    differences = dict.fromkeys(embedders, 0.0)
    for embed in embedders.values():
        embed([theirs.tokenizer.decode(prompts.take(LONGEST))] * 2)
    for number in range(arguments.rounds):
        lengths = [draw(SHORTEST, LONGEST) for _ in range(arguments.passages)]
        texts = [theirs.tokenizer.decode(prompts.take(length)) for length in lengths]
        vectors = {}
        for name in reversed(embedders) if number % 2 else embedders:
            start = time.perf_counter()
            vectors[name] = embedders[name](texts)
            rates[name].append(sum(lengths) / (time.perf_counter() - start))
            print(f"{name}: {rates[name][-1]:.0f} tokens/s", file=sys.stderr, flush=True)
        for name in embedders:
            differences[name] = max(
                differences[name], np.abs(vectors[name] - vectors[THEIRS]).max()
            )
    print_table(
        {
            "Embedder": f"{name}, {arguments.dtype}" if name == THEIRS else f"ours, {name}",
            "Tokens/s": f"{median(rates[name]):.0f}",
            "Ratio (range)": spread(list(np.divide(rates[name], rates[THEIRS]))),
            "Largest difference": f"{differences[name]:.1e}",
        }
        for name in embedders
    )


if __name__ == "__main__":
    main()
