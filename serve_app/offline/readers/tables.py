"""CSV: named columns under a header, or bare rows of token ids."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from serve_app.errors import RequestError
from serve_app.offline.readers.row_maker import RowMaker
from serve_app.offline.readers.rows import (
    InputError,
    Row,
    field_name,
    is_token_id,
    parse_token_ids,
)
from serve_app.offline.readers.text_files import MAX_ROW_CHARACTERS, lines_of
from serve_app.protocol.fields.synonyms import CONSTRAINT_KINDS, SYNONYMS
from serve_app.protocol.fields.translate import FOREIGN_FIELDS
from serve_app.protocol.options import Options

HEADER_WITHIN = 20
"""Lines searched for the header."""

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udcfe"  # Decoding never produces it.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(\d{1,2}|\d{4,})\s*|\s*-?0,\d+\s*")
_PHRASE_FIELDS = ("stop", "bad_words")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")
_WHOLE_FIELDS = tuple(
    name for name, field in Options.model_fields.items() if field.annotation in (int, int | None)
)
_ID_LISTS = ("stop_token_ids", "allowed_token_ids")
_TEXT_CONSTRAINTS = ("regex", "grammar", "whitespace_pattern")
_TITLE_LINES = 2
_MOST_LISTED = 20


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    known: int

    @property
    def spaced(self) -> bool:
        """Whether the author types a space after each separator."""
        later = [name for name in self.names[1:] if name]
        return bool(later) and all(name.startswith(" ") for name in later)


def read_table(path: Path, encoding: str | None, maker: RowMaker) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(lines_of(path, encoding), HEADER_WITHIN))
    if top and top[0].startswith("```"):
        raise InputError(f"{path} is wrapped in a Markdown code fence; delete the ``` lines")
    header = _find_header(top, maker)
    if header is None:
        if maker.names_columns:
            maker.wanted(_cells(next(filter(_has_data, top), "")))
            maker.check_columns(path)
        _require_token_ids(path, top, maker)
        return _read_token_ids(path, encoding)
    if start := _table_around(header, top):
        raise InputError(
            f"{path} has no {maker.prompt_fields[0]} column. Line {start} names "
            f"{_listed(top[start - 1])}: choose one with --prompt-field, or use --template. "
            f"If the header is line {header.line}, delete the lines above it"
        )
    above = top[: header.line - 1]
    if any(_has_data(line) for line in above):
        maker.notify(f"Skipping what is above the header on line {header.line}.")
    if header.spaced:
        maker.notify("As in the header, spaces after a separator are padding, unless quoted.")
    return _read_records(path, encoding, header, maker)


def _has_data(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + '" \n')) and not _SEPARATOR_HINT.fullmatch(line)


def _cells(line: str, separator: str | None = None) -> list[str]:
    """Those that are not empty, by the line's commonest separator unless one is given."""
    cells = next(csv.reader([line], delimiter=separator or max(_SEPARATORS, key=line.count)), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _listed(line: str) -> str:
    names = _cells(line)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"{name!r:.40}" for name in names[:_MOST_LISTED]) + more


def _table_around(header: _Header, top: list[str]) -> int | None:
    """The line where a table starts, if `header` may be one of its rows with a cell like "text"."""
    above = {n: line for n, line in enumerate(top[: header.line - 1], 1) if _has_data(line)}
    width = sum(bool(name.strip()) for name in header.names)
    names_only_fields = width > 1 and header.known == width
    if not above or names_only_fields:
        return None
    if _ends_inside_quotes(top[: header.line - 1]):
        return min(above)
    if header.separator == _NO_SEPARATOR:
        # A title has a line or two, and then the header or a gap.
        adjoining = all(header.line - back in above for back in range(1, _TITLE_LINES + 2))
        wide = [n for n, line in above.items() if len(_cells(line)) > 1]
        return min(above) if adjoining or len(wide) > 1 else None
    # A title has fewer cells than the table under it.
    below = next(filter(_has_data, top[header.line :]), None)
    if below is not None:
        width = min(width, len(next(csv.reader([below], delimiter=header.separator))))
    rows = (n for n, line in above.items() if len(_cells(line, header.separator)) >= max(width, 2))
    return next(rows, None)


def _ends_inside_quotes(lines: list[str]) -> bool:
    """Whether the next line belongs to a quoted cell of these."""
    separator = max(_SEPARATORS, key="".join(lines).count)
    *_, last = csv.reader([*lines, "next"], delimiter=separator)
    return last != ["next"]


def _find_header(top: list[str], maker: RowMaker) -> _Header | None:
    hint = _SEPARATOR_HINT.fullmatch(top[0]) if top else None
    readings = (_as_header(n, line, hint and hint[1], maker) for n, line in enumerate(top, 1))
    headers = [header for header in readings if header]
    # A title such as "Prompt" looks like a header, until the next line with data is a wider one.
    if len(headers) > 1:
        title, below = headers[:2]
        alone = sum(bool(name.strip()) for name in title.names) == 1
        next_to_it = not any(map(_has_data, top[title.line : below.line - 1]))
        if alone and next_to_it and _names_columns(below, top):
            return below
    return headers[0] if headers else None


def _names_columns(header: _Header, top: list[str]) -> bool:
    """Whether it has several of our fields, and the rows under it as many cells as it has."""
    rows = csv.reader(filter(_has_data, top[header.line :]), delimiter=header.separator)
    return header.known > 1 and len(next(rows, [])) == len(header.names)


def _as_header(number: int, line: str, separators: str | None, maker: RowMaker) -> _Header | None:
    readings = []
    for separator in separators or _SEPARATORS:
        written = next(csv.reader([line], delimiter=separator), [])
        names = {field_name(name.strip().strip('"')) for name in written}
        if maker.has_prompt(names):
            # Under a single column, a comma can only be part of the prompt.
            used = separator if len(written) > 1 else _NO_SEPARATOR
            readings.append(_Header(number, written, used, len(names & maker.known)))
    return max(readings, key=lambda header: header.known, default=None)


def _read_records(
    path: Path, encoding: str | None, header: _Header, maker: RowMaker
) -> Iterator[Row]:
    names = [name.strip().strip('"') for name in header.names]
    width = max(place for place, name in enumerate(names, 1) if name)
    if maker.keeps_all:  # Such as the index that pandas writes.
        names = [name or f"column_{place}" for place, name in enumerate(names[:width], 1)]
    try:
        columns = {written: names.index(written) for written in maker.wanted(names).values()}
    except RequestError as error:
        raise InputError(f"{path}, line {header.line}: the column {error}") from None
    maker.check_columns(path)
    options = {name for name in columns if field_name(name) in maker.option_fields}
    reader = csv.reader(
        islice(lines_of(path, encoding), header.line, None),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            advice = "quote the whole field and double the quotes inside it"
            if (last := header.line + reader.line_num) > line:
                raise InputError(
                    f"{path}, lines {line} to {last}: a quote is not closed properly, so the rows "
                    f"cannot be told apart; {advice}"
                ) from None
            yield Row(line=line, error=f"has a stray quote; {advice}")
            continue
        if header.separator == "\t" and _are_several_rows(cells, len(header.names)):
            raise InputError(
                f"{path}, lines {line} to {header.line + reader.line_num}: these could be one row "
                "with a quoted cell, or several rows with a plain quote in their text. Save the "
                "table as CSV or JSONL"
            )
        if any(cell.strip() for cell in cells[width:]):
            problem = f"has {len(cells)} fields under a header of {width}"
            yield Row(line=line, error=f"{problem}; quote text that contains {header.separator!r}")
        elif any(cell.strip() for cell in cells):
            filled = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
            # An empty cell is no value. Only options are ever anything but text.
            typed = {name: option_in_cell(field_name(name), filled[name]) for name in options}
            yield maker.row(line, {name: cell or None for name, cell in filled.items()}, typed)


def _are_several_rows(cells: list[str], width: int) -> bool:
    """Whether each line of a row has all its tabs. Many programs write TSV with no quoting."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def option_in_cell(name: str, cell: str) -> object:
    """A cell that is ambiguous gives the error for its row."""
    if CONSTRAINT_KINDS.get(name) in _TEXT_CONSTRAINTS:
        return cell or None
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    if (option := SYNONYMS.get(name, name)) in _PHRASE_FIELDS:
        return [cell] if cell else None
    if option in _WHOLE_FIELDS + _ID_LISTS and _THOUSANDS.fullmatch(cell.strip()):
        problem = f"{cell.strip()!a:.40} is ambiguous: write a whole number with no separator"
        return RequestError(name, problem + (", or a list like [1, 2]" * (option in _ID_LISTS)))
    if option in _ID_LISTS and re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})+\s*", cell):
        return list(map(int, cell.split(",")))
    text = (cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell).strip()
    if name in FOREIGN_FIELDS and name != "adapter_id":  # These have no declared type to go by.
        with suppress(ValueError):
            return json.loads(text.lower())
    return text or None


def _is_token_row(line: str) -> bool:
    """numpy starts a comment with `# `; a spreadsheet's `#N/A` is a bad row."""
    return _has_data(line) and not line.startswith("# ")


def _require_token_ids(path: Path, top: list[str], maker: RowMaker) -> None:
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
            f"{_listed(top[number - 1])} with --prompt-field"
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
