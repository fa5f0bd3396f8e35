"""The loads for which TensorRT-LLM's rate on an H100 has been published."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

from serve_app.errors import GptjError
from serve_app.protocol.messages import Output
from serve_app.protocol.options import Options

LOAD_NAMES = ("batch-1", "batch-64", "batch-1024", "MLPerf")
MLPERF_REQUESTS = 384
"""The number of requests in the MLPerf load: twice as many as TensorRT-LLM ran at once."""


class Load(NamedTuple):
    name: str
    published: int
    """TensorRT-LLM's output tokens a second, in FP8."""
    lengths: list[tuple[int, int]]
    """The (prompt tokens, new tokens) of each request."""
    beams: int = 1

    @property
    def output_tokens(self) -> int:
        return sum(new for _, new in self.lengths)


def loads(tokens: int = 128) -> list[Load]:
    """Return the loads.

    The published rates are for 128 `tokens`, and fewer scale all lengths down.
    """
    draw, scale = random.Random(0), tokens / 128
    # MLPerf's articles cannot be shipped, so these only have their lengths: prompts of 900 tokens
    # and summaries of 69, on average.
    summaries = [
        (
            round(draw.uniform(300, 1500) * scale),
            max(round(draw.triangular(30, 128, 49) * scale), 1),
        )
        for _ in range(MLPERF_REQUESTS)
    ]
    return [
        Load("batch-1", 185, [(tokens, tokens)]),
        Load("batch-64", 10_907, [(tokens, tokens)] * 64),
        Load("batch-1024", 26_150, [(tokens, tokens)] * 1024),
        Load("MLPerf", 2_583, summaries, beams=4),
    ]


def numbered_tokenizer(vocab_size: int) -> str:
    names = {str(token): token for token in range(vocab_size)}
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(names, "0")).to_str()


def add_requests(engine, lengths, *, return_logits=False, stream=False, **options) -> None:
    """Add requests with random prompts, which miss the prefix cache, and fixed output lengths."""
    for prompt, new in lengths:
        tokens = random.choices(range(engine.info.config.vocab_size), k=prompt)
        given = Options.of({"max_tokens": new, "temperature": 0, "ignore_eos": True} | options)
        engine.add(
            engine.processor.request(tokens, given, stream=stream, return_logits=return_logits)
        )


def steps(engine) -> Iterator[list[Output]]:
    """Step the engine until it is idle, and yield each step's outputs."""
    while engine.busy:
        events = engine.step()
        if error := next((event.error for event in events if event.error), None):
            raise GptjError(error)
        yield events
