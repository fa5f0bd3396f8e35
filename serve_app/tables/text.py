"""Reads a .txt file as one prompt, or as one prompt a line."""

from collections.abc import Iterator
from pathlib import Path

from serve_app.tables.rows import InputError, Notify, Row, bare_row
from serve_app.tables.text_files import MAX_ROW_CHARACTERS, lines_of, open_text


def read_lines(path: Path, encoding: str | None) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip():
            yield bare_row(number, line.removesuffix("\n"))


def read_whole(path: Path, encoding: str | None, notify: Notify) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{path} is past the limit of {MAX_ROW_CHARACTERS:,} characters for one prompt; "
            "--lines reads one prompt a line"
        )
    if "\n" in text.strip():
        notify(f"Reading all of {path} as one prompt; --lines reads one prompt a line.")
    if text.endswith("\n"):
        notify(f"{path} ends with a line break, which stays part of the prompt.")
    if text:
        yield bare_row(1, text)
