"""The records that a row produces: one for each choice, or one score, vector, label or error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from serve_app.offline.settings import Task
from serve_app.protocol.arrays import Floats
from serve_app.protocol.messages import Output, Request
from serve_app.tables.rows import Row

Record = dict[str, Any]

GENERATED = (
    "index",
    "id",
    "choice",
    "text",
    "token_ids",
    "finish_reason",
    "prompt_tokens",
    "completion_tokens",
    "beam_score",
    "token_logprobs",
    "top_logprobs",
    "line",
    "error",
)
SCORED = (
    "index",
    "id",
    "perplexity",
    "logprob",
    "scored_tokens",
    "is_greedy",
    "token_logprobs",
    "line",
    "error",
)
COLUMNS: dict[Task, tuple[str, ...]] = {
    "generate": GENERATED,
    "score": SCORED,
    "embed": ("index", "id", "embedding", "prompt_tokens", "line", "error"),
    "classify": ("index", "id", "label", "score", "prompt_tokens", "line", "error"),
    "hidden_states": ("index", "id", "token_ids", "prompt_tokens", "line", "error"),
    "lens": ("index", "id", "lens", "prompt_tokens", "line", "error"),
}
LABELLED = ("probability", "probabilities")
LABEL_PREFIX = "probability_"
"""In a table, each label's probability has a column named this prefix plus the label."""
_OURS = {*GENERATED, *SCORED, *LABELLED}


@dataclass(frozen=True)
class Result:
    """One finished row's records, and its token counts for the throughput figures."""

    index: int
    records: list[Record]
    prompt_tokens: int = 0
    new_tokens: int = 0
    logits: bytes | None = None
    """The bytes of the row's .npz file, with --logits."""
    states: Floats | None = None
    """[layers, positions, width], with --hidden-states."""

    @property
    def failed(self) -> bool:
        return "error" in self.records[0]


def is_ours(name: str, task: Task) -> bool:
    """Return True if `name` is reserved for an output field of this task."""
    return name in _OURS or name in COLUMNS[task] or name.startswith(LABEL_PREFIX)


def _renamed(kept: Record, task: Task) -> Record:
    """Prefix `input_` to each copied input column whose name clashes with an output field's."""
    renamed: Record = {}
    for written, cell in kept.items():
        name = written
        while is_ours(name, task) or name in renamed:
            name = f"input_{name}"
        renamed[name] = cell
    return renamed


def records_of(index: int, row: Row, task: Task, contents: list[Record]) -> list[Record]:
    """Return one output record for each dict of result fields in `contents`.

    Each also gets the row's index, its id, and the input columns that are copied to the output.
    """
    kept = _renamed(row.kept, task)
    return [{"index": index, "id": row.id} | content | kept for content in contents]


def failure(index: int, row: Row, task: Task, problem: str, **more: Any) -> Result:
    """Return the result of a row that failed, which is one error record."""
    record = {"finish_reason": "error", "line": row.line, "error": problem}
    return Result(index, records_of(index, row, task, [record | more]))


RowBundle = list[tuple[int, Row]]
"""A group of rows that is sent to an engine in one call. Each has its index in the input."""


class SharedWork(NamedTuple):
    """The requests that answer one row, or several rows that share them."""

    rows: RowBundle
    requests: list[Request]
    results: Callable[[list[Output]], list[Result]]
    """Makes the rows' results from the requests' outputs, none of which is an error."""


@dataclass(frozen=True)
class Reply:
    """An engine's results for one bundle of rows."""

    results: list[Result]
    engine_seconds: float
    """The seconds since the engine that answered finished loading. Throughput is timed from
    then."""
