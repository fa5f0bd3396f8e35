"""What becomes of a row: a record for each choice, one score, or one error."""

from dataclasses import dataclass
from typing import Any

from serve_app.offline.rows import Row

Record = dict[str, Any]


@dataclass(frozen=True)
class Result:
    index: int
    records: list[Record]
    prompt_tokens: int = 0
    new_tokens: int = 0
    logits: bytes | None = None
    """An .npz file."""

    @property
    def failed(self) -> bool:
        return "error" in self.records[0]


def failure(index: int, row: Row, problem: str) -> Result:
    record = {"index": index, "id": row.id, "finish_reason": "error"}
    return Result(index, [record | {"line": row.line, "error": problem}])


RowBundle = list[tuple[int, Row]]
"""Rows that travel to an engine together, each with its index."""


@dataclass(frozen=True)
class Reply:
    results: list[Result]
    engine_seconds: float
    """How long the engine that answered has been ready."""
