"""Parses the text of a table's cell as the value of a decoding option."""

import json
import re
from contextlib import suppress

from serve_app.errors import RequestError
from serve_app.protocol.fields.synonyms import CONSTRAINT_KINDS, SYNONYMS
from serve_app.protocol.fields.translate import FOREIGN_FIELDS
from serve_app.protocol.options import Options

_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(\d{1,2}|\d{4,})\s*|\s*-?0,\d+\s*")
_PHRASE_FIELDS = ("stop", "bad_words")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")
_WHOLE_FIELDS = tuple(
    name for name, field in Options.model_fields.items() if field.annotation in (int, int | None)
)
_ID_LISTS = ("stop_token_ids", "allowed_token_ids")
_TEXT_CONSTRAINTS = ("regex", "grammar", "whitespace_pattern")


def option_in_cell(name: str, cell: str) -> object:
    """Return the value of the option `name` in a cell, or None if the cell is empty.

    For an ambiguous cell, return the RequestError that its row is to fail with.
    """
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
    if name in FOREIGN_FIELDS and name != "adapter_id":  # These have no declared type.
        with suppress(ValueError):
            return json.loads(text.lower())
    return text or None
