"""The `Row` that every reader yields, and the checks on a row's prompt, id and field names."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from serve_app.errors import GptjError, RequestError
from serve_app.protocol.options import Options

TEXT_FIELDS = ("prompt", "text")
TOKEN_FIELDS = ("token_ids", "input_ids", "prompt_token_ids")
OPTION_FIELDS = frozenset(Options.model_fields) - {"stream_interval", "priority"}

_MISREAD = re.compile("[\ud800-\udfff]|\0[^\0]\0[^\0]\0")
_TOKEN_ID = re.compile(r"(?!.*\.000$)-?(0|[1-9]\d{0,17})(\.\d+)?([eE]\+?\d\d?)?", re.ASCII)
_BAD_ROWS_SHOWN = 5

Notify = Callable[[str], None]
"""Shows the user one line."""


class InputError(GptjError):
    """The input file as a whole cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Row:
    line: int
    """The row's first line in a text file, or its number in a sheet, array or Parquet file."""
    prompt: str | list[int] = ""
    id: str | int | float | None = None
    context: str | list[int] = ""
    options: dict[str, Any] = field(default_factory=dict)
    padded: bool = False
    """True if trailing end tokens of `prompt` are padding, as in a .npy matrix."""
    messages: list[dict[str, Any]] | None = None
    call: dict[str, Any] | None = None
    """The `url` and `body` of a row of OpenAI's batch files."""
    kept: dict[str, Any] = field(default_factory=dict)
    """The cells to copy to the output, by their columns' names in the input."""
    error: str | None = None
    """Why the row cannot be used."""


def report_bad_rows(errors: Iterable[tuple[int, str]], count: int, notify: Notify) -> None:
    """Show the first few of `count` bad rows, which are given as pairs of line and error."""
    for line, error in islice(errors, _BAD_ROWS_SHOWN):
        notify(f"line {line}: {error}")
    if count > _BAD_ROWS_SHOWN:
        notify(f"... and {count - _BAD_ROWS_SHOWN} more.")


def field_name(written: str) -> str:
    """Normalise a column's name, so that `Max Tokens ` and `max-tokens` are both `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", written.strip().casefold())


def is_token_id(written: str) -> bool:
    """Return True if the text is a whole number that can only be meant as a token id.

    numpy and pandas write ids as `12.0` or `1.2e+01`. `012` is text, and `3.000` may mean 3000.
    """
    return bool(_TOKEN_ID.fullmatch(written)) and float(written).is_integer()


def parse_token_ids(written: str) -> list[int]:
    """Parse token ids written as `1,2,3`, `[1, 2, 3]`, `1 2 3` or `"1";"2";"3";;`."""
    bare = written.strip(" \n").removeprefix("[").removesuffix("]")
    # Allow only one kind of separator in a row, or `1;3,290` would be read as three ids.
    if separator := next((mark for mark in ";\t|," if mark in bare), None):
        line = re.sub(r"[\r\n]", " ", bare)
        try:
            quoted = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            quoted = [line]
        cells = [cell.strip() for cell in quoted]
    else:
        cells = bare.replace('"', "").split()
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    for cell in cells:
        if not is_token_id(cell):
            raise RequestError("token_ids", f"{cell!r:.40} is not a token id")
    return [int(float(cell)) for cell in cells]


def bare_row(line: int, prompt: object, padded: bool = False) -> Row:
    """Return a row that has only a prompt, or a bad row if the prompt is invalid."""
    try:
        return Row(line=line, prompt=checked_prompt("prompt", prompt), padded=padded)
    except RequestError as error:
        return Row(line=line, error=str(error))


def checked_prompt(name: str, value: object) -> str | list[int]:
    """Return the field `name` as text or token ids. Raise RequestError if it is neither."""
    if isinstance(value, str | bytes):
        return checked_text(name, value)
    if not isinstance(value, list):
        raise RequestError(name, f"must be text or a list of token ids, not {value!r:.40}")
    tokens = list(map(as_whole, value))
    for token in tokens:
        if type(token) is not int:
            raise RequestError(name, f"{token!r:.40} is not a token id")
    return tokens


def as_whole(value: Any) -> Any:
    """Turn a float such as 3.0 into an int, and return any other value unchanged.

    pandas turns a column of whole numbers into floats once one of them is missing.
    """
    return int(value) if isinstance(value, float) and value.is_integer() else value


def checked_text(name: str, value: str | bytes) -> str:
    """Return the value as text. Raise RequestError if it was decoded with the wrong encoding."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if broken := _MISREAD.search(text):
        raise RequestError(
            name,
            f"is not valid Unicode at character {broken.start() + 1}; if the file is not UTF-8, "
            "name its encoding, as in --encoding cp1252",
        )
    return text


def checked_id(value: object) -> str | int | float | None:
    if value is None or type(value) is int:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | dict):
        raise RequestError("id", f"must be text or a number, not {value!r:.40}")
    return checked_text("id", value if isinstance(value, bytes) else str(value))
