"""One row of input, whatever format it came from, and the names of its fields."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.errors import GptjError, RequestError
from serve_app.offline.settings import SCORING_OPTIONS, JobSettings
from serve_app.protocol.options import Options

TEXT_FIELDS = ("prompt", "text")
TOKEN_FIELDS = ("token_ids", "input_ids", "prompt_token_ids")
OPTION_FIELDS = frozenset(Options.model_fields) - {"stream_interval", "priority"}

_MOST_NAMED = 20
_MISREAD = re.compile("[\ud800-\udfff]|\0[^\0]\0[^\0]\0")
_TOKEN_ID = re.compile(r"(?!.*\.000$)-?(0|[1-9]\d{0,17})(\.\d+)?([eE]\+?\d\d?)?", re.ASCII)

Notify = Callable[[str], None]


class InputError(GptjError):
    """The input as a whole cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Row:
    line: int
    """Where it starts in a text file, or its place in an array or Parquet file, from 1."""
    prompt: str | list[int] = ""
    id: str | int | float | None = None
    context: str | list[int] = ""
    options: dict[str, Any] = field(default_factory=dict)
    padded: bool = False
    """Whether end tokens at the end of `prompt` are padding."""
    error: str | None = None


def field_name(written: str) -> str:
    """`Max Tokens ` and `max-tokens` are both max_tokens."""
    return re.sub(r"[\s_-]+", "_", written.strip().casefold())


def is_token_id(written: str) -> bool:
    """numpy and pandas write ids as `12.0` or `1.2e+01`. `012` is text, and `3.000` may be 3000."""
    return bool(_TOKEN_ID.fullmatch(written)) and float(written).is_integer()


def parse_token_ids(written: str) -> list[int]:
    """Ids as a table holds them: `1,2,3`, `[1, 2, 3]`, `1 2 3` or `"1";"2";"3";;`."""
    bare = written.strip(" \n").removeprefix("[").removesuffix("]")
    # One separator a row, or else the digit groups of `1;3,290` would pass for two ids.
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


class RowMaker:
    """Picks the prompt, id and options out of records, and says which fields it passes over."""

    def __init__(self, settings: JobSettings, options: Options, notify: Notify) -> None:
        chosen = settings.prompt_field
        self.prompt_fields = (field_name(chosen),) if chosen else TEXT_FIELDS + TOKEN_FIELDS
        usable = {"context", "truncate_prompt_tokens", *SCORING_OPTIONS}
        self.known = {"id", *self.prompt_fields, *(usable if settings.score else OPTION_FIELDS)}
        self.defaults = dict(options)
        self.notify = notify
        self._ignored: set[str] = set()

    def wanted(self, names: Iterable[str]) -> dict[str, str]:
        """Our names for the fields that matter, with the spelling each has in `names`."""
        found: dict[str, str] = {}
        for written in names:
            name = field_name(written)
            if name in found:
                raise RequestError(name, "is given twice")
            if name in self.known:
                found[name] = written
            elif name and name not in self._ignored and len(self._ignored) < _MOST_NAMED:
                self._ignored.add(name)
                self.notify(f"Ignoring the field {written!r:.60}.")
        return found

    def row(self, line: int, record: Mapping[str, Any]) -> Row:
        row_id = None
        try:
            values = {
                name: record[written]
                for name, written in self.wanted(record).items()
                if record[written] is not None
            }
            row_id = _row_id(values.get("id"))
            prompt = self._take_prompt(values)
            context = checked_prompt("context", values.get("context", ""))
            options = self._options(values)
        except GptjError as error:
            return Row(line=line, id=row_id, error=str(error))
        return Row(line=line, id=row_id, prompt=prompt, context=context, options=options)

    def _options(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {name: _whole(values[name]) for name in sorted(values.keys() & OPTION_FIELDS)}
        if given:
            given = Options.from_text(given)
            Options.of(self.defaults | given)
        return given

    def _take_prompt(self, values: dict[str, Any]) -> str | list[int]:
        match [name for name in self.prompt_fields if name in values]:
            case []:
                raise RequestError(
                    self.prompt_fields[0], "is missing (--prompt-field names another field)"
                )
            case [name]:
                value = values.pop(name)
                if name in TOKEN_FIELDS and isinstance(value, str):
                    return parse_token_ids(value)
                return checked_prompt(name, value)
            case names:
                raise RequestError(
                    " and ".join(names), "each could be the prompt; choose with --prompt-field"
                )


def bare_row(line: int, prompt: object, padded: bool = False) -> Row:
    """A row that is nothing but its prompt."""
    try:
        return Row(line=line, prompt=checked_prompt("prompt", prompt), padded=padded)
    except RequestError as error:
        return Row(line=line, error=str(error))


def checked_prompt(name: str, value: object) -> str | list[int]:
    if isinstance(value, str | bytes):
        return _checked_text(name, value)
    if not isinstance(value, list):
        raise RequestError(name, f"must be text or a list of token ids, not {value!r:.40}")
    tokens = list(map(_whole, value))
    for token in tokens:
        if type(token) is not int:
            raise RequestError(name, f"{token!r:.40} is not a token id")
    return tokens


def _whole(value: Any) -> Any:
    """pandas turns a column of whole numbers into floats once one of them is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _checked_text(name: str, value: str | bytes) -> str:
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if broken := _MISREAD.search(text):
        raise RequestError(
            name,
            f"is not valid Unicode at character {broken.start() + 1}; if the file is not UTF-8, "
            "name its encoding, as in --encoding cp1252",
        )
    return text


def _row_id(value: object) -> str | int | float | None:
    if value is None or type(value) is int:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | dict):
        raise RequestError("id", f"must be text or a number, not {value!r:.40}")
    return _checked_text("id", value if isinstance(value, bytes) else str(value))
