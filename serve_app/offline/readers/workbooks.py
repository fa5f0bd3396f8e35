"""Excel workbooks: one sheet of named columns under a header."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape

from serve_app.errors import GptjError, RequestError
from serve_app.offline.readers.row_maker import RowMaker
from serve_app.offline.readers.rows import InputError, Row, field_name
from serve_app.offline.readers.tables import HEADER_WITHIN, option_in_cell
from serve_app.offline.settings import JobSettings, is_workbook

NUMBER_FORMAT = "xlsx_number_format"
"""With "value", how a date or a formatted number is kept on its way to another workbook."""


def read_workbook(path: Path, settings: JobSettings, maker: RowMaker) -> Iterator[Row]:
    # It warns of features that it would drop on saving, but this file is only read.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        # It gives either a formula or the value that was saved with it, so it is opened twice.
        with (
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            sheet, line = _find_table(path, values, settings.sheet, maker)
            rows = zip(_rows(sheet), _rows(formulas[sheet.title]), strict=True)
            yield from _read(path, rows, line, maker, is_workbook(settings.output))
    except GptjError:
        raise
    except Exception as error:  # Its zip and XML readers each have errors of their own.
        raise InputError(
            f"{path} cannot be read as a workbook ({str(error)!s:.100}). "
            "Save it as .xlsx, with no password"
        ) from None


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state a size that is too small.
    yield from sheet.iter_rows()


def _find_table(path: Path, book: Any, title: str | None, maker: RowMaker) -> tuple[Any, int]:
    """The one sheet that has a prompt column, and the row of its header."""
    titles = ", ".join(f"{sheet.title!r}" for sheet in book.worksheets)
    sheets = [sheet for sheet in book.worksheets if title in (None, sheet.title)]
    if not sheets:
        raise InputError(f"{path} has no sheet {title!r:.60}. It has {titles}")
    found = [(sheet, line) for sheet in sheets if (line := _header_line(sheet, maker))]
    if len(found) > 1:
        listed = ", ".join(f"{sheet.title!r}" for sheet, _ in found)
        raise InputError(f"{path} has prompts in the sheets {listed}; choose one with --sheet")
    if not found:
        rows = (_filled(row) for sheet in sheets for row in islice(_rows(sheet), HEADER_WITHIN))
        if (widest := max(rows, key=len, default=[])) == []:
            raise InputError(f"{path} has no prompts")
        raise InputError(
            f"{path} has no {maker.prompt_fields[0]} column. It has {widest!r:.300}: "
            "choose one with --prompt-field, or use --template"
        )
    if len(book.worksheets) > 1:
        maker.notify(f"Reading only the sheet {found[0][0].title!r}.")
    return found[0]


def _header_line(sheet: Any, maker: RowMaker) -> int | None:
    """A title has fewer cells than the table under it. A wider row means that this one is data."""
    top = [_filled(row) for row in islice(_rows(sheet), HEADER_WITHIN)]
    named = [n for n, texts in enumerate(top) if maker.has_prompt(map(field_name, texts))]
    if not named:
        return None
    first = named[0]
    if len(top[first]) == 1 and named[1:] and len(top[named[1]]) > 1:
        between = top[first + 1 : named[1]]
        first = first if any(between) else named[1]
    above = [texts for texts in top[:first] if texts]
    if any(len(texts) >= max(len(top[first]), 2) for texts in above) or len(above) > 3:
        return None
    return first + 1


def _read(
    path: Path, rows: Iterator[Any], line: int, maker: RowMaker, keeps_formats: bool
) -> Iterator[Row]:
    *above, (header, _) = islice(rows, line)
    if any(_filled(cells) for cells, _ in above):
        maker.notify(f"Skipping what is above the header in row {line}.")
    names = [(_text(cell) or "").strip() for cell in header]
    try:
        columns = {written: names.index(written) for written in maker.wanted(names).values()}
    except RequestError as error:
        raise InputError(f"{path}, row {line}: the column {error}") from None
    maker.check_columns(path)
    for number, (cells, formulas) in enumerate(rows, line + 1):
        if not (_filled(cells) or _filled(formulas)):
            continue
        if maker.keeps_all:  # A column with no name still holds someone's data.
            unnamed = (n for n, cell in enumerate(cells) if _text(cell) and not any(names[n:][:1]))
            columns |= {f"column_{place + 1}": place for place in unnamed}
        own = {name: cells[at] if at < len(cells) else None for name, at in columns.items()}
        texts = {name: _text(cell) for name, cell in own.items()}
        options = (name for name in own if field_name(name) in maker.option_fields)
        typed = {name: option_in_cell(field_name(name), texts[name] or "") for name in options}
        kept = {name: _kept(cell, keeps_formats) for name, cell in own.items()}
        row = maker.row(number, texts, typed, kept)
        yield replace(row, error=_fault(columns, cells, formulas, maker) or row.error)


def _fault(columns: dict[str, int], cells: Any, formulas: Any, maker: RowMaker) -> str | None:
    for name, at in columns.items():
        if at >= len(cells):
            continue
        if formulas[at].data_type == "f" and cells[at].value is None and cells[at].data_type == "n":
            return f"{name}: is a formula with no saved value; open and save the workbook first"
        if cells[at].data_type == "e" and field_name(name) in maker.prompt_fields:
            return f"{name}: holds the error {cells[at].value}"
    return None


def _filled(cells: Any) -> list[str]:
    return [text.strip() for text in map(_text, cells) if text and text.strip()]


def _text(cell: Any) -> str | None:
    """What a CSV of the sheet would hold, but with every digit and with dates in ISO 8601."""
    value = None if cell is None else cell.value
    if isinstance(value, str | None):
        return value and unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _kept(cell: Any, keeps_formats: bool) -> object:
    value = None if cell is None else cell.value
    if isinstance(value, str | None):
        return _text(cell)
    is_number = isinstance(value, int | float)
    if keeps_formats and cell.number_format != "General":
        return {"value": value if is_number else to_excel(value), NUMBER_FORMAT: cell.number_format}
    return value if is_number else _text(cell)
