"""Each output format, written from results in input order without holding them all."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from serve_app.offline.results import Record

NO_TOKEN = -1
"""Fills the place of a failed row, or of a choice that a row did not ask for."""

_GENERATED = (
    *("index", "id", "choice", "text", "token_ids", "finish_reason", "prompt_tokens"),
    *("completion_tokens", "beam_score", "token_logprobs", "top_logprobs", "line", "error"),
)
_SCORED = (
    *("index", "id", "perplexity", "logprob", "scored_tokens", "is_greedy", "token_logprobs"),
    *("line", "error"),
)
_LISTS = ("token_ids", "token_logprobs", "top_logprobs")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20'")
# Valid inside JSON strings, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ROW_GROUP = 1024

Item = TypeVar("Item")


@dataclass(frozen=True)
class Finished:
    rows: Iterable[list[Record]]
    """Each row's records. Can be read more than once."""
    score: bool
    end_token: int
    batch_size: int

    def records(self) -> Iterator[Record]:
        return (record for row in self.rows for record in row)

    @property
    def columns(self) -> tuple[str, ...]:
        return _SCORED if self.score else _GENERATED


Writer = Callable[[Finished, Path], None]


def json_line(record: Record) -> str:
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"


def write_json_lines(results: Finished, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, results.records()))


def write_csv(results: Finished, path: Path) -> None:
    columns = [name for name in results.columns if name not in _LISTS]
    # Excel takes a file for UTF-8 only if it starts with the mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(columns)
        for record in results.records():
            table.writerow(_inert(record.get(name)) for name in columns)


def _inert(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    ):
        return "'" + value
    return value


def write_token_csv(results: Finished, path: Path) -> None:
    with path.open("w", encoding="ascii", newline="") as file:
        csv.writer(file).writerows(r.get("token_ids", [NO_TOKEN]) for r in results.records())


def write_parquet(results: Finished, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = (record["id"] for record in results.records() if record["id"] is not None)
    numbered = all(isinstance(row_id, int) and abs(row_id) < 2**63 for row_id in ids)
    alternative = pa.struct({"token_id": pa.int32(), "logprob": pa.float64()})
    kinds = {
        "id": pa.int64() if numbered else pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "token_logprobs": pa.list_(pa.float64()),
        "top_logprobs": pa.list_(pa.list_(alternative)),
        "is_greedy": pa.bool_(),
        **dict.fromkeys(("text", "finish_reason", "error"), pa.string()),
        **dict.fromkeys(("beam_score", "perplexity", "logprob"), pa.float64()),
    }
    schema = pa.schema({name: kinds.get(name, pa.int64()) for name in results.columns})
    with pq.ParquetWriter(path, schema) as file:
        for group in _groups(results.records(), _ROW_GROUP):
            if not numbered:
                group = [r if r["id"] is None else r | {"id": str(r["id"])} for r in group]
            file.write_table(pa.Table.from_pylist(group, schema))


def write_array(results: Finished, path: Path) -> None:
    layout = _Layout(results)
    header = {"descr": layout.dtype, "fortran_order": False, "shape": (layout.rows, *layout.shape)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(layout.values(row).tobytes() for row in results.rows)


def write_predictions(results: Finished, folder: Path) -> None:
    layout = _Layout(results)
    folder.mkdir()
    for step, rows in enumerate(_groups(results.rows, results.batch_size), 1):
        np.savez(
            folder / f"prediction_{step}.npz",
            predictions=np.stack([layout.values(row) for row in rows]),
            index=np.array([row[0]["index"] for row in rows]),
            global_step=step,
        )


class _Layout:
    """One shape for every row: a perplexity, or new tokens padded with the end token."""

    def __init__(self, results: Finished) -> None:
        self.results = results
        self.rows = self.choices = self.width = 0
        for row in results.rows:
            self.rows += 1
            self.choices = max(self.choices, len(row))
            self.width = max(self.width, *(len(r.get("token_ids", ())) for r in row))
        tokens = (self.choices, self.width) if self.choices > 1 else (self.width,)
        self.shape = () if results.score else tokens
        self.dtype = "<f8" if results.score else "<i4"

    def values(self, row: list[Record]) -> NDArray[Any]:
        if self.results.score:
            return np.array(row[0].get("perplexity", np.nan), self.dtype)
        values = np.full((self.choices, self.width), NO_TOKEN, self.dtype)
        for place, record in zip(values, row, strict=False):
            if (tokens := record.get("token_ids")) is not None:
                place[:] = tokens + [self.results.end_token] * (self.width - len(tokens))
        return values.reshape(self.shape)


def _groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group
