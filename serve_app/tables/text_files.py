"""Opens text files in any encoding and with any line ends."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from serve_app.errors import SettingsError
from serve_app.tables.rows import InputError

MAX_ROW_CHARACTERS = 2**24

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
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

# Undecodable bytes become a lone surrogate, which fails only the row that they are in.
_MARK_BROKEN = "serve_app.mark_broken"
codecs.register_error(_MARK_BROKEN, lambda error: ("\udcff", error.end))


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    r"""Open a text file so that every line end reads as `\n`.

    A byte-order mark overrides `encoding`. Raise InputError if the file is a known binary format.
    """
    with path.open("rb") as file:
        start = file.read(32)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}, not the plain text that its name promises")
    found = json.detect_encoding(start)
    return path.open(encoding=found if found in _MARKED else encoding or found, errors=_MARK_BROKEN)


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a text file's lines, with their ends. Raise InputError at a line past the limit."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: the limit is {MAX_ROW_CHARACTERS:,} characters a line"
                )
            # Joining files leaves their byte-order marks at the start of lines.
            yield line.removeprefix("\ufeff")


def read_setting_file(setting: str, name: str) -> str:
    """Return the text of the file that a setting names. Errors name that setting."""
    try:
        with open_text(Path(name).expanduser()) as file:
            text = file.read(MAX_ROW_CHARACTERS)
        text.encode()
    except OSError as error:
        raise SettingsError(f"{setting}: {name} cannot be read: {error.strerror}") from None
    except UnicodeEncodeError:
        raise SettingsError(f"{setting}: {name} is not valid text; save it as UTF-8") from None
    return text
