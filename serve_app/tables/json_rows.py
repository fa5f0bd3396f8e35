"""Reads JSON Lines, and JSON files that hold a list of rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serve_app.tables.row_maker import RowMaker
from serve_app.tables.rows import InputError, Row, bare_row
from serve_app.tables.text_files import lines_of, open_text

MAX_JSON_BYTES = 2**30

_SPACE = re.compile(r"\s*")
_LIST_OF_ROWS = re.compile(r"\s*\[\s*(\{|$)")
_FAULTS = (ValueError, RecursionError)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r:.40} is given twice")
        record[key] = value
    return record


# Not strict, so that a tab typed inside a string is a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def read_json_lines(path: Path, encoding: str | None, maker: RowMaker) -> Iterator[Row]:
    if _LIST_OF_ROWS.match(_first_line(path, encoding)):
        yield from _read_document(path, encoding, maker)
        return
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip():
            try:
                value = _DECODER.decode(line.rstrip())
            except _FAULTS as error:
                yield Row(line=number, error=_describe(error))
            else:
                yield _row(number, value, maker)


def read_json(path: Path, encoding: str | None, maker: RowMaker) -> Iterator[Row]:
    """Read a .json file, which may also hold JSON Lines, as many tools write them."""
    first = _first_line(path, encoding).strip()
    one_a_line = not first or (first.startswith("{") and first.endswith("}"))
    return (read_json_lines if one_a_line else _read_document)(path, encoding, maker)


def _first_line(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as file:
        return next((line for line in iter(lambda: file.readline(2**20), "") if line.strip()), "")


def _read_document(path: Path, encoding: str | None, maker: RowMaker) -> Iterator[Row]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is past the limit of 1 GiB for a JSON list; use JSON Lines")
    with open_text(path, encoding) as file:
        text = file.read()
    line = 1
    counted = 0
    try:
        for start, value in _items(text):
            line = line + text.count("\n", counted, start)
            counted = start
            yield _row(line, value, maker)
    except _FAULTS as error:
        where = f"line {error.lineno}" if hasattr(error, "lineno") else f"after line {line}"
        raise InputError(f"{path}, {where}: {_describe(error)}") from None


def _items(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each item of a JSON list with its offset in the text, from which its line is counted.

    A document that is not a list is one item.
    """

    def past_space(offset: int) -> int:
        return match.end() if (match := _SPACE.match(text, offset)) else offset

    at = past_space(0)
    if not text.startswith("[", at):
        yield at, _DECODER.decode(text)
        return
    at = past_space(at + 1)
    while not text.startswith("]", at):
        value, end = _DECODER.raw_decode(text, at)
        yield at, value
        at = past_space(end)
        if text.startswith(",", at):
            at = past_space(at + 1)
        elif not text.startswith("]", at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    if (rest := past_space(at + 1)) < len(text):
        raise json.JSONDecodeError("Extra data after the list", text, rest)


def _row(line: int, value: object, maker: RowMaker) -> Row:
    match value:
        case dict():
            return maker.row(line, value)
        case [str() | list() as prompt, int() | float(), int() | float()]:
            return bare_row(line, prompt)
        case _:
            return bare_row(line, value)


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        place = f"at column {error.colno}, {found!r}" if found else "at the end of the line"
        return f"not valid JSON: {error.msg.removesuffix(' at')} {place}"
    return f"not valid JSON: {'nested too deeply' if isinstance(error, RecursionError) else error}"
