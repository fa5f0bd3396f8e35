"""A writer for each output format. Each streams the results in input order."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from serve_app.offline.answering.results import COLUMNS, LABEL_PREFIX, Record, is_ours
from serve_app.offline.settings import Task
from serve_app.protocol.pooling import unpacked_vector

NO_TOKEN = -1
"""The token id written for a failed row, or for a choice that a row did not ask for."""

_LISTS = ("token_ids", "token_logprobs", "top_logprobs")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20'")
# These characters are valid inside JSON strings, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)*%?")
_ROW_GROUP = 1024

Item = TypeVar("Item")


@dataclass(frozen=True)
class Finished:
    """A finished job's results, as the writers read them."""

    rows: Iterable[list[Record]]
    """Each row's records. The iterable can be read more than once."""
    task: Task
    end_token: int
    batch_size: int
    labels: tuple[str, ...] = ()

    def records(self) -> Iterator[Record]:
        for record in (record for row in self.rows for record in row):
            if self.task == "embed" and "embedding" in record:
                record["embedding"] = unpacked_vector(record["embedding"]).tolist()
            yield record

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The task's own output fields, without probabilities or kept columns."""
        if self.task != "classify":
            return COLUMNS[self.task]
        unused = "score" if self.all_labels else "label"
        return tuple(name for name in COLUMNS[self.task] if name != unused)

    @property
    def flat_columns(self) -> list[str]:
        """The `columns` that fit in a CSV or workbook, which leaves out the per-token lists."""
        return [name for name in self.columns if name not in _LISTS]

    @cached_property
    def all_labels(self) -> tuple[str, ...]:
        """The labels of --choice, or the classifier's labels."""
        if self.task != "classify":
            return self.labels
        answered = (record for record in self.records() if "error" not in record)
        return tuple(next(answered, {}).get("probabilities", ()))

    @cached_property
    def further_columns(self) -> dict[str, set[type]]:
        """Maps each label's probability column, and each copied input column, to its types."""
        shares = ["probability", *(LABEL_PREFIX + label for label in self.all_labels)]
        found: dict[str, set[type]] = {name: {float} for name in shares if self.all_labels}
        for record in (record for row in self.rows for record in row):
            for name in (name for name in record if not is_ours(name, self.task)):
                too_large = isinstance(value := record[name], int) and abs(value) >= 2**53
                kinds = found.setdefault(name, set())
                if value is not None:
                    kinds.add(str if too_large else type(value))
        return found

    def table_rows(self) -> Iterator[Record]:
        """Yield the records, with a field added for each label's probability."""
        for record in self.records():
            shares = record.get("probabilities", {})
            yield record | {LABEL_PREFIX + label: share for label, share in shares.items()}


Writer = Callable[[Finished, Path], None]


def json_line(record: Record) -> str:
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"


def write_json_lines(results: Finished, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, results.records()))


def write_openai(results: Finished, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for record in results.records():
            response = record.get("response")
            error = None if response else {"code": "invalid_request", "message": record["error"]}
            names = {"id": f"batch_req_{record['index']}", "custom_id": record["id"]}
            file.write(json_line(names | {"response": response, "error": error}))


def write_csv(results: Finished, path: Path) -> None:
    columns = results.flat_columns
    # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_inert, [*columns, *results.further_columns]))
        for record in results.table_rows():
            ours = (_inert(record.get(name)) for name in columns)
            table.writerow([*ours, *(_kept(record.get(name)) for name in results.further_columns)])


def _kept(cell: object) -> object:
    """Return a copied input cell as it is written to a CSV.

    Lists and dicts become JSON. Text that a spreadsheet would run as a formula gets an apostrophe
    in front, unless it is only a signed number such as -5.
    """
    if isinstance(cell, list | dict):
        return _as_text(cell)
    return cell if isinstance(cell, str) and _SIGNED_NUMBER.fullmatch(cell) else _inert(cell)


def _as_text(cell: object) -> str | None:
    return cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False)


def _inert(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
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
        "embedding": pa.list_(pa.float32()),
        "is_greedy": pa.bool_(),
        **dict.fromkeys(("text", "label", "finish_reason", "error"), pa.string()),
        **dict.fromkeys(("beam_score", "perplexity", "logprob", "score"), pa.float64()),
    }
    columns = {name: kinds.get(name, pa.int64()) for name in results.columns}
    plain: list[tuple[set[type], Any]] = [
        ({int}, pa.int64()),
        ({int, float}, pa.float64()),
        ({bool}, pa.bool_()),
    ]
    for name, seen in results.further_columns.items():
        columns[name] = next((kind for held, kind in plain if seen and seen <= held), pa.string())
    texts = [name for name in results.further_columns if columns[name] == pa.string()]
    schema = pa.schema(columns)
    with pq.ParquetWriter(path, schema) as file:
        for group in _groups(results.table_rows(), _ROW_GROUP):
            group = [r | {name: _as_text(r.get(name)) for name in texts} for r in group]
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
    """The array shape and dtype that all rows share in a .npy or .npz output.

    A row holds its perplexity, vector or scores, or its new tokens padded with the end token.
    """

    def __init__(self, results: Finished) -> None:
        self.results = results
        self.rows = self.choices = self.width = 0
        self.shape: tuple[int, ...] = ()
        for row in results.rows:
            self.rows += 1
            self.choices = max(self.choices, len(row))
            self.width = max(self.width, *(len(r.get("token_ids", ())) for r in row))
            if results.task != "generate" and "error" not in row[0]:
                self.shape = np.shape(self._numbers(row[0]))
        if results.task == "generate":
            self.shape = (self.choices, self.width) if self.choices > 1 else (self.width,)
        self.dtype = {"generate": "<i4", "embed": "<f4"}.get(results.task, "<f8")

    def _numbers(self, record: Record) -> Any:
        if self.results.task == "embed":
            return unpacked_vector(record["embedding"])
        if self.results.task == "score":
            return record["perplexity"]
        return record["score"] if "score" in record else list(record["probabilities"].values())

    def values(self, row: list[Record]) -> NDArray[Any]:
        if self.results.task != "generate":
            numbers = np.nan if "error" in row[0] else self._numbers(row[0])
            return np.full(self.shape, numbers, self.dtype)
        values = np.full((self.choices, self.width), NO_TOKEN, self.dtype)
        for place, record in zip(values, row, strict=False):
            if (tokens := record.get("token_ids")) is not None:
                place[:] = tokens + [self.results.end_token] * (self.width - len(tokens))
        return values.reshape(self.shape)


def _groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group
