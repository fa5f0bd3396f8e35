"""Text files in any encoding and with any line ends."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from serve_app.offline.rows import InputError

MAX_ROW_CHARACTERS = 2**24

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a numpy array",
    b"{\\rtf1": "rich text",
    b"version https://git-lfs": "a Git LFS pointer",
}

# Undecodable bytes become a lone surrogate, which spoils the row they are in and no other.
_MARK_BROKEN = "serve_app.mark_broken"
codecs.register_error(_MARK_BROKEN, lambda error: ("\udcff", error.end))


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Every line end reads as `\\n`. A byte-order mark outranks `encoding`."""
    with path.open("rb") as file:
        start = file.read(4096)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}, not the plain text that its name promises")
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    return path.open(encoding=marked or encoding or _unmarked_encoding(start), errors=_MARK_BROKEN)


def _unmarked_encoding(start: bytes) -> str:
    """In UTF-16, every ASCII character has a zero byte, always on the same side."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 8 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: the limit is {MAX_ROW_CHARACTERS:,} characters a line"
                )
            # Joining files leaves their byte-order marks at the start of lines.
            yield line.removeprefix("\ufeff")
