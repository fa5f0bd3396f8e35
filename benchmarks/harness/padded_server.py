"""Serves transformers' `generate` on padded batches, as existing GPT-J servers do.

Usage: python -m benchmarks.harness.padded_server MODEL DTYPE PORT
"""

import sys
from queue import Empty, Queue

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness.peer_http import answer, serve

BATCH_SIZE = 20
GATHER_SECONDS = 0.05


def generate(model, bodies: list[dict]) -> list[list[int]]:
    """Generate for a left-padded batch, which runs for as long as its longest request."""
    prompts = [body["prompt"] for body in bodies]
    width, new = max(map(len, prompts)), max(body["max_tokens"] for body in bodies)
    output = model.generate(
        torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
        max_new_tokens=new,
        min_new_tokens=new,
        do_sample=False,
        pad_token_id=0,
    )
    rows = output[:, width:].tolist()
    return [row[: body["max_tokens"]] for row, body in zip(rows, bodies, strict=True)]


def work(model, queue: Queue) -> None:
    while True:
        batch = [queue.get()]
        try:
            while len(batch) < BATCH_SIZE:
                batch.append(queue.get(timeout=GATHER_SECONDS))
        except Empty:
            pass
        bodies, futures = zip(*batch, strict=True)
        for future, tokens in zip(futures, generate(model, bodies), strict=True):
            answer(future, tokens)


def main(source: str, dtype: str, port: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    work(model, serve(int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
