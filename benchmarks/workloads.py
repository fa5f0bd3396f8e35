"""The workloads of the speed benchmarks, their prompts, and the timing of their answers."""

import argparse
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from serve_app.tables.text_files import lines_of


@dataclass(frozen=True)
class Workload:
    """Requests that are all sent at once."""

    lengths: list[tuple[int, int]]
    """The (prompt tokens, new tokens) of each request."""
    common: int = 0
    """The length of a prefix that all the prompts share, in addition to their own tokens."""
    beams: int = 1

    @property
    def new_tokens(self) -> int:
        return sum(new for _, new in self.lengths)


def mixed(count: int) -> Workload:
    draw = random.Random(0).randint
    return Workload([(draw(16, 256), draw(16, 128)) for _ in range(count)])


WORKLOADS = {
    "single": Workload([(32, 128)]),
    "mixed": mixed(32),
    "uniform": Workload([(128, 128)] * 16),
    "long": Workload([(1900, 64)] * 4),
    "shared": Workload([(32, 32)] * 16, common=1000),
}
SUMMARIES = Workload([(600, 64), (800, 64), (1000, 64), (1200, 64)], beams=4)
"""A workload like MLPerf's summarisation task for GPT-J."""
WARM_UP = Workload([(200, 4), (200, 6), (150, 8)])

Ask = tuple[list[int], int]
"""A prompt's tokens, and the number of tokens to generate."""


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True, help="a checkpoint's folder or hub id")
    parser.add_argument(
        "--text",
        required=True,
        type=Path,
        help='passages: JSON lines with a "text", or plain lines',
    )
    return parser


def read_passages(path: Path) -> list[str]:
    lines = [line.rstrip("\n") for line in lines_of(path, None) if line.strip()]
    return (
        [json.loads(line)["text"] for line in lines] if path.suffix.lower() == ".jsonl" else lines
    )


class Prompts:
    """A source of prompts from real text.

    None is given out twice, so the prefix cache never helps.
    """

    def __init__(self, path: Path, tokenizer_json: str) -> None:
        encode = Tokenizer.from_str(tokenizer_json).encode
        self._tokens = (t for passage in read_passages(path) for t in encode(passage + "\n").ids)

    def take(self, count: int) -> list[int]:
        tokens = list(islice(self._tokens, count))
        if len(tokens) < count:
            raise SystemExit("--text is too short to give every request a fresh prompt")
        return tokens

    def asks(self, workload: Workload) -> list[Ask]:
        common = self.take(workload.common)
        return [(common + self.take(prompt), new) for prompt, new in workload.lengths]


@dataclass
class Timing:
    """When the tokens of each request arrived, in seconds since all were sent."""

    arrivals: list[list[tuple[float, int]]] = field(default_factory=list)
    """For each request, the (time, token count) of each streamed chunk."""

    @property
    def seconds(self) -> float:
        return max(pieces[-1][0] for pieces in self.arrivals)

    @property
    def tokens(self) -> list[int]:
        return [sum(count for _, count in pieces) for pieces in self.arrivals]

    @property
    def rate(self) -> float:
        return sum(self.tokens) / self.seconds

    @property
    def first_token(self) -> list[float]:
        return [pieces[0][0] for pieces in self.arrivals]

    @property
    def per_token(self) -> list[float]:
        """Each request's mean time per token after the first. A chunk may have several tokens."""
        return [
            (pieces[-1][0] - pieces[0][0]) / (tokens - 1)
            for pieces, tokens in zip(self.arrivals, self.tokens, strict=True)
            if len(pieces) > 1
        ]


def print_table(rows: Iterable[dict[str, object]]) -> None:
    """Print rows as a Markdown table, with the first row's keys as its header."""
    if rows := list(rows):
        for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
            print("|", " | ".join(map(str, cells)), "|")
        print(flush=True)
