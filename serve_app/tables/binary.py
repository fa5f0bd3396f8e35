"""Reads Parquet tables, and numpy arrays of token ids."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serve_app.errors import RequestError
from serve_app.tables.row_maker import RowMaker
from serve_app.tables.rows import InputError, Row, bare_row


def read_parquet(path: Path, maker: RowMaker) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            names = file.schema_arrow.names
            columns = maker.wanted(names)
            maker.check_columns(path)
            if not maker.has_prompt(columns):
                raise InputError(
                    f"{path} has no prompt column among {names!r:.200}; "
                    "choose one with --prompt-field"
                )
            batches = file.iter_batches(batch_size=256, columns=list(columns.values()))
            records = (r for batch in batches for r in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, record in enumerate(records, 1):
                yield maker.row(number, dict.fromkeys(record) | _present(record))
    except RequestError as error:
        raise InputError(f"{path}: the column {error}") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _present(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record without its null and NaN values, at any depth. Both mean missing."""
    return {
        key: _present(value) if isinstance(value, dict) else value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def read_array(path: Path) -> Iterator[Row]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(
            f"{path} is not a whole .npy array of numbers ({error}); "
            "pad rows to one length with the end token"
        ) from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf":
        raise InputError(
            f"{path} must hold rows of token ids, not {array.dtype} in the shape {array.shape}"
        )
    for number, tokens in enumerate(np.atleast_2d(array) if array.size else (), 1):
        yield bare_row(number, tokens.tolist(), padded=True)
