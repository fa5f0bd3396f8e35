"""Reads rows from the one sheet of an Excel workbook that has a prompt column."""

import datetime
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

from openpyxl.utils.datetime import to_excel

from serve_app.errors import GptjError
from serve_app.tables.headers import HEADER_WITHIN, HeaderSearch
from serve_app.tables.number_formats import is_zero_padded, plain_number, shown_number
from serve_app.tables.row_maker import RowMaker
from serve_app.tables.rows import InputError, Row, field_name
from serve_app.tables.xlsx import Cell, Workbook

NUMBER_FORMAT = "xlsx_number_format"
"""The key that carries a cell's number format from an input workbook to an output workbook. A
copied date or formatted number is held as `{"value": ..., NUMBER_FORMAT: ...}`."""


def read_workbook(path: Path, title: str | None, maker: RowMaker) -> Iterator[Row]:
    try:
        with ZipFile(path) as archive:
            book = Workbook(archive)
            yield from _read_sheet(path, book, *_find_sheet(path, book, title, maker), maker)
    except GptjError:
        raise
    except Exception as error:  # A damaged zip, XML or value each raises an error of its own.
        raise InputError(
            f"{path} cannot be read as a workbook ({str(error)!s:.100}). "
            "Save it as .xlsx, with no password"
        ) from None


def _find_sheet(
    path: Path, book: Workbook, title: str | None, maker: RowMaker
) -> tuple[str, HeaderSearch]:
    """Return the title of the one sheet that has a prompt column, and the search that found it."""
    searches = {own: _search(book, own, maker) for own in book.sheets if title in (None, own)}
    if title is not None and not searches:
        titles = ", ".join(map(repr, book.sheets))
        raise InputError(f"{path} has no sheet {title!r:.60}. It has {titles}")
    found = [own for own, one in searches.items() if one.header and not one.enclosing_table()]
    if len(found) > 1:
        listed = ", ".join(map(repr, found))
        raise InputError(f"{path} has prompts in the sheets {listed}; choose one with --sheet")
    if not found:
        lines = [(search, line) for search in searches.values() for line in search.lines]
        if not lines:
            raise InputError(f"{path} has no prompts")
        search, widest = max(lines, key=lambda pair: len(pair[0].lines[pair[1]]))
        raise search.no_prompt_column(path, search.enclosing_table() or widest)
    if len(book.sheets) > 1:
        maker.notify(f"Reading only the sheet {found[0]!r}.")
    return found[0], searches[found[0]]


def _search(book: Workbook, title: str, maker: RowMaker) -> HeaderSearch:
    """Search a sheet for its header. A header of several rows is found at its last row."""
    top = dict(book.rows(title, last=HEADER_WITHIN))
    width = max((max(cells) + 1 for cells in top.values()), default=0)
    grid: list[list[str]] = [[] for _ in range(HEADER_WITHIN)]
    for number, cells in top.items():
        following = min((later for later in top if later > number), default=float("inf"))
        ending = {at: cell for at, cell in cells.items() if cell.merged_until < following}
        grid[number - 1] = [_shown(ending.get(at, Cell())) for at in range(width)]
    return HeaderSearch({"": grid}, maker, "row")


def _read_sheet(
    path: Path, book: Workbook, title: str, search: HeaderSearch, maker: RowMaker
) -> Iterator[Row]:
    header = search.header
    assert header
    named = {at for at, name in enumerate(header.names) if name}
    columns = search.columns(path, header.names)
    for number, cells in book.rows(title):
        if number <= header.line:
            continue
        if maker.keeps_all:  # A column with no name still holds someone's data.
            unnamed = (at for at in cells if at not in named and _shown(cells[at]))
            columns |= {f"column_{at + 1}": at for at in unnamed}
        own = {name: cells.get(at, Cell()) for name, at in columns.items()}
        texts = {
            name: _plain(cell) if field_name(name) in maker.option_fields else _shown(cell)
            for name, cell in own.items()
        }
        kept = {name: _kept(cell, maker.keeps_formats) for name, cell in own.items()}
        row = maker.table_row(number, texts, kept)
        problems = (_problem(name, cell, maker) for name, cell in own.items() if cell.problem)
        yield replace(row, error=next(filter(None, problems), row.error))


def _problem(name: str, cell: Cell, maker: RowMaker) -> str | None:
    """Return the error that a cell gives its row, if any."""
    if cell.problem == "uncalculated":
        return (
            f"{name}: is a formula with no saved value; "
            "recalculate and save the workbook in a spreadsheet program first"
        )
    if field_name(name) not in maker.text_fields:
        return None
    if cell.problem == "covered":
        return f"{name}: is merged with the cell to its left; unmerge them"
    return f"{name}: holds the error {cell.value}"


def _plain(cell: Cell) -> str:
    """Return the cell's value as text, whatever its format. Dates are in ISO 8601."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        return plain_number(value)
    return "" if value is None else str(value)


def _shown(cell: Cell) -> str:
    """Return the cell's text for a prompt or an id, in which a number has its format applied."""
    if isinstance(cell.value, int | float):
        return shown_number(cell.value, cell.number_format)
    return _plain(cell)


def _kept(cell: Cell, keeps_formats: bool) -> object:
    """Return the value of a cell that is copied to the output.

    With `keeps_formats`, a formatted number or date is returned with its format. Otherwise a date
    or a zero-padded number, such as a postcode, becomes text, and other numbers stay numbers.
    """
    value = cell.value
    if isinstance(value, str | None):
        return value
    if keeps_formats and cell.number_format != "General":
        number = value if isinstance(value, int | float) else to_excel(value)
        return {"value": number, NUMBER_FORMAT: cell.number_format}
    is_quantity = isinstance(value, int | float) and not is_zero_padded(cell.number_format)
    return value if is_quantity else _shown(cell)
