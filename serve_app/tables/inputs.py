"""The package's entry point, which picks a reader by the file's extension."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from serve_app.errors import SettingsError
from serve_app.tables.delimited import read_delimited
from serve_app.tables.json_rows import read_json, read_json_lines
from serve_app.tables.row_maker import RowMaker, RowSpec
from serve_app.tables.rows import InputError, Notify, Row
from serve_app.tables.settings import ReadingSettings
from serve_app.tables.text import read_lines, read_whole

_TEXT_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
_EXTENSIONS = (*_TEXT_READERS, ".xlsx", ".parquet", ".npy", ".txt")


def read_rows(
    source: str, settings: ReadingSettings, spec: RowSpec, notify: Notify, limit: int | None = None
) -> Iterator[Row]:
    """Yield the first `limit` rows of the file `source`, or all its rows.

    A row that cannot be read is yielded with its `error` set. A file that cannot be read, or that
    has no rows, raises InputError.
    """
    maker = RowMaker(settings, spec, notify)
    rows = islice(_read_file(input_path(source), settings, maker), limit)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{source} has no prompts")
    yield first
    yield from rows
    maker.check_columns(source)


def input_path(name: str) -> Path:
    """Return the input's path. Raise InputError unless it is a file with a known extension."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if path.suffix.lower() not in _EXTENSIONS:
        raise InputError(f"{path}: the input's name must end in one of {', '.join(_EXTENSIONS)}")
    return path


def _read_file(path: Path, settings: ReadingSettings, maker: RowMaker) -> Iterator[Row]:
    extension = path.suffix.lower()
    if extension == ".xlsx":
        from serve_app.tables.workbooks import read_workbook

        return read_workbook(path, settings.sheet, maker)
    if settings.sheet is not None:
        raise SettingsError("--sheet is only for an .xlsx input")
    if extension == ".txt":
        if settings.lines:
            return read_lines(path, settings.encoding)
        return read_whole(path, settings.encoding, maker.notify)
    if extension in _TEXT_READERS:
        return _TEXT_READERS[extension](path, settings.encoding, maker)
    from serve_app.tables.binary import read_array, read_parquet

    return read_array(path) if extension == ".npy" else read_parquet(path, maker)
