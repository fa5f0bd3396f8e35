"""The file in which `gptj eval --output` puts each row's result."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from serve_app.errors import GptjError, SettingsError, say


class RowFile:
    """Takes one model's records at a time, and writes each as a line of JSON."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, model: str, records: Iterable[dict[str, Any]]) -> None:
        try:
            self._file.writelines(as_json({"model": model, **one}) + "\n" for one in records)
            self._file.flush()
        except OSError as error:
            raise GptjError(f"cannot write {self._file.name}: {error.strerror}") from None


def as_json(value: Any, indent: int | None = None) -> str:
    """Return JSON for a value that may hold a dataset's numpy numbers, dates or other objects."""

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, indent=indent, default=plain)


@contextmanager
def open_row_file(path: Path, overwrite: bool) -> Iterator[RowFile]:
    """Yield a file that becomes `path` if the block succeeds.

    After a failure, the rows of the models that had finished stay in PATH.partial.
    """
    partial = path.with_name(f"{path.name}.partial")
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise SettingsError(f"--output: {path} must be a file whose name ends in .jsonl")
    if not overwrite and (taken := next(filter(Path.exists, (path, partial)), None)):
        raise SettingsError(f"{taken} already exists; --overwrite replaces it")
    try:
        file = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"--output: cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield RowFile(file)
    except BaseException:
        if partial.stat().st_size:
            say(f"The rows so far are in {partial}.")
        else:
            partial.unlink()
        raise
    partial.replace(path)
