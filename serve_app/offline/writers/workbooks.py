"""Writes results as an Excel workbook, in which text stays text and nothing is cut off."""

import json
import math
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from serve_app.offline.answering.results import Record, is_ours
from serve_app.offline.writers.formats import Finished
from serve_app.tables.workbooks import NUMBER_FORMAT

SHEET_ROWS = 2**20 - 1
"""Excel's limit on rows, less the header. Further rows go on further sheets."""
SHEET_COLUMNS = 2**14
"""Excel's limit on columns. Further columns go on further sheets, in the same rows."""
CELL_CHARACTERS = 32767
"""Excel's limit for a cell, in UTF-16 code units. A longer text goes on in the next column."""
_EXACT_BELOW = 10**15
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE_LENGTH = len("_x0000_")


def write_workbook(results: Finished, path: Path) -> None:
    """Write the results as .xlsx, after the copied input columns so that it resembles the input."""
    kept = [name for name in results.further_columns if not is_ours(name, results.task)]
    widths = dict.fromkeys([*kept, *results.flat_columns, *results.further_columns], 1)
    for record in results.table_rows():
        for name in widths:
            widths[name] = max(widths[name], len(_pieces(record.get(name))))
    header = [
        f"{name} (part {part + 1})" if part else name
        for name, width in widths.items()
        for part in range(width)
    ]
    book = openpyxl.Workbook(write_only=True)
    bands = [slice(start, start + SHEET_COLUMNS) for start in range(0, len(header), SHEET_COLUMNS)]
    records = results.table_rows()
    for number, first in enumerate(records, 1):
        title = "results" if number == 1 else f"results {number}"
        sheets = [
            book.create_sheet(f"{title} (part {part + 1})" if part else title)
            for part in range(len(bands))
        ]
        for sheet in sheets:
            sheet.freeze_panes = "A2"
        own = chain([first], islice(records, SHEET_ROWS - 1))
        for values in chain([list(map(_escaped, header))], (_values(one, widths) for one in own)):
            for sheet, band in zip(sheets, bands, strict=True):
                sheet.append([_cell(sheet, value) for value in values[band]])
    book.save(path)


def _values(record: Record, widths: dict[str, int]) -> list[Any]:
    """Return a record's cells, with each field padded to its number of columns in `widths`.

    A field has several columns if some text in it is too long for one cell.
    """
    values = []
    for name, width in widths.items():
        pieces = _pieces(record.get(name))
        values += pieces + [None] * (width - len(pieces))
    return values


def _pieces(value: Any) -> list[Any]:
    """Return the cells for one value: a number that Excel holds exactly, or text split to fit."""
    is_formatted = isinstance(value, dict) and NUMBER_FORMAT in value
    is_exact = isinstance(value, int) and abs(value) < _EXACT_BELOW
    is_finite = isinstance(value, float) and math.isfinite(value)
    if value is None or is_formatted or is_exact or is_finite:
        return [value]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(_escaped(text).encode("utf-16-le")) <= 2 * CELL_CHARACTERS:
        return [_escaped(text)]
    size = CELL_CHARACTERS // (_ESCAPE_LENGTH if _NEEDS_ESCAPE.search(text) else 2)
    return [_escaped(text[start : start + size]) for start in range(0, len(text), size)]


def _escaped(text: str) -> str:
    """Escape control characters, which XML cannot hold, in the workbook's form `_x001B_`."""
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, dict):
        cell = WriteOnlyCell(sheet, value["value"])
        cell.number_format = value[NUMBER_FORMAT]
    else:
        cell = WriteOnlyCell(sheet, value)
    if isinstance(cell.value, str):
        cell.data_type = "s"  # openpyxl would take "=1+1" for a formula, and "#N/A" for an error.
    return cell
