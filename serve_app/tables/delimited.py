"""Reads CSV and TSV files: named columns under a header, or bare rows of token ids."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from serve_app.errors import RequestError
from serve_app.tables.headers import HEADER_WITHIN, Grid, Header, HeaderSearch
from serve_app.tables.row_maker import RowMaker
from serve_app.tables.rows import InputError, Row, is_token_id, parse_token_ids
from serve_app.tables.text_files import MAX_ROW_CHARACTERS, lines_of

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udcfe"  # Decoding never produces this character.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


def read_delimited(path: Path, encoding: str | None, maker: RowMaker) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(lines_of(path, encoding), HEADER_WITHIN))
    if top and top[0].startswith("```"):
        raise InputError(f"{path} is wrapped in a Markdown code fence; delete the ``` lines")
    hint = _SEPARATOR_HINT.fullmatch(top[0]) if top else None
    grids = {separator: _split(top, separator) for separator in (hint[1] if hint else _SEPARATORS)}
    search = HeaderSearch(grids, maker, "line")
    header = search.header
    if header is None:
        if maker.has_template:
            maker.wanted(next(iter(search.lines.values()), []))
            maker.check_columns(path)
        _require_token_ids(path, top, search, maker)
        return _read_token_ids(path, encoding)
    if _ends_inside_quotes(top[: header.line - 1]):
        raise search.no_prompt_column(path, min(search.lines))
    if start := search.enclosing_table():
        raise search.no_prompt_column(path, start)
    return _read_records(path, encoding, search, header, maker)


def _has_data(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + '" \n')) and not _SEPARATOR_HINT.fullmatch(line)


def _split(lines: list[str], separator: str) -> Grid:
    """Split CSV lines into cells, and return a list of cells for each line.

    A row with quoted line breaks spans several lines. The first gets all its cells, and the others
    get empty lists.
    """
    grid: list[list[str]] = []
    while rest := lines[len(grid) :]:
        reader = csv.reader(rest, delimiter=separator, strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            cells, length = next(csv.reader([rest[0].rstrip("\n")], delimiter=separator)), 1
        grid += [cells if _has_data(rest[0]) else [], *([] for _ in range(length - 1))]
    return grid


def _ends_inside_quotes(lines: list[str]) -> bool:
    """Return True if the line after `lines` would continue a quoted cell."""
    separator = max(_SEPARATORS, key="".join(lines).count)
    *_, last = csv.reader([*lines, "next"], delimiter=separator)
    return last != ["next"]


def _read_records(
    path: Path, encoding: str | None, search: HeaderSearch, header: Header, maker: RowMaker
) -> Iterator[Row]:
    names = header.names
    width = max(place for place, name in enumerate(names, 1) if name)
    if maker.keeps_all:  # A column may have no name, as the index that pandas writes has none.
        names = [name or f"column_{place}" for place, name in enumerate(names[:width], 1)]
    columns = search.columns(path, names)
    later = [cell for cell in header.cells[1:] if cell]
    if is_spaced := bool(later) and all(cell.startswith(" ") for cell in later):
        maker.notify("As in the header, spaces after a separator are padding, unless quoted.")
    # Under a single column, a comma can only be part of the prompt.
    separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    header_end = header.line + "".join(header.cells).count("\n")
    reader = csv.reader(
        islice(lines_of(path, encoding), header_end, None),
        delimiter=separator,
        skipinitialspace=is_spaced,
        strict=True,
    )
    while True:
        line = header_end + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            advice = "quote the whole field and double the quotes inside it"
            if (last := header_end + reader.line_num) > line:
                raise InputError(
                    f"{path}, lines {line} to {last}: a quote is not closed properly, so the rows "
                    f"cannot be told apart; {advice}"
                ) from None
            yield Row(line=line, error=f"has a stray quote; {advice}")
            continue
        if separator == "\t" and _are_several_rows(cells, len(header.cells)):
            raise InputError(
                f"{path}, lines {line} to {header_end + reader.line_num}: these could be one row "
                "with a quoted cell, or several rows with a plain quote in their text. Save the "
                "table as CSV or JSONL"
            )
        if any(cell.strip() for cell in cells[width:]):
            problem = f"has {len(cells)} fields under a header of {width}"
            yield Row(line=line, error=f"{problem}; quote text that contains {separator!r}")
        elif any(cell.strip() for cell in cells):
            filled = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
            yield maker.table_row(line, filled)


def _are_several_rows(cells: list[str], width: int) -> bool:
    """Return True if a TSV row with quoted line breaks could also be several unquoted rows.

    That is so if each of its lines has `width` cells. Many programs write TSV with no quoting, so a
    quote may be plain text.
    """
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _is_token_row(line: str) -> bool:
    """Return whether a line of a token-id file is a row, and not blank or a numpy `# ` comment.

    A spreadsheet's `#N/A` counts as a row, so that it is reported as a bad one.
    """
    return _has_data(line) and not line.startswith("# ")


def _require_token_ids(path: Path, top: list[str], search: HeaderSearch, maker: RowMaker) -> None:
    """Raise InputError unless a file with no header clearly holds rows of token ids."""
    rows = {
        number: re.findall(r'[^\s,;|"\[\]]+', line)
        for number, line in enumerate(top, 1)
        if _is_token_row(line)
    }
    if not rows:
        return
    number, first = next(iter(rows.items()))
    advice = f"add a header that names the {maker.prompt_fields[0]} column"
    if not all(map(is_token_id, first)):
        raise InputError(
            f"{path}, line {number}: {top[number - 1].strip()!r:.80} is neither a header with a "
            f"prompt column nor a row of token ids; {advice}, or choose one of "
            f"{search.listed(number)} with --prompt-field"
        )
    if all(len(cells) == 1 for cells in rows.values()):
        raise InputError(
            f"{path} has one number a line, which could be text or a token id; {advice} "
            "or the token_ids column"
        )
    if len(first) > 2 and first == [str(column) for column in range(len(first))]:
        maker.notify(f"Line {number} is read as token ids; delete it if it numbers the columns.")


def _read_token_ids(path: Path, encoding: str | None) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path, encoding), 1):
        if _is_token_row(line):
            try:
                yield Row(line=number, prompt=parse_token_ids(line))
            except RequestError as error:
                yield Row(line=number, error=str(error))
