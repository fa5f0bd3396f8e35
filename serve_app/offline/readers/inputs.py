"""The rows of a job's input, one at a time."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from serve_app.offline.job import Job
from serve_app.offline.readers.json_rows import read_json, read_json_lines
from serve_app.offline.readers.row_maker import RowMaker
from serve_app.offline.readers.rows import InputError, Notify, Row, bare_row
from serve_app.offline.readers.tables import read_table
from serve_app.offline.readers.text import read_lines, read_whole

_TEXT_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
}
_EXTENSIONS = (*_TEXT_READERS, ".xlsx", ".parquet", ".npy", ".txt")


def read_rows(job: Job, notify: Notify) -> Iterator[Row]:
    """A row that cannot be read carries its error; a file that cannot raises InputError."""
    settings = job.settings
    if settings.input is None:
        RowMaker(job, notify).check_columns("--text")
        yield bare_row(1, settings.text)
        return
    maker = RowMaker(job, notify)
    rows = islice(_read_file(input_path(settings.input), job, maker), settings.row_limit)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{settings.input} has no prompts")
    yield first
    yield from rows
    maker.check_columns(settings.input)


def input_path(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if path.suffix.lower() not in _EXTENSIONS:
        raise InputError(f"{path}: the input's name must end in one of {', '.join(_EXTENSIONS)}")
    return path


def _read_file(path: Path, job: Job, maker: RowMaker) -> Iterator[Row]:
    settings = job.settings
    extension = path.suffix.lower()
    if extension == ".txt":
        if settings.lines:
            return read_lines(path, settings.encoding)
        return read_whole(path, settings.encoding, maker.notify)
    if extension in _TEXT_READERS:
        return _TEXT_READERS[extension](path, settings.encoding, maker)
    if extension == ".xlsx":
        from serve_app.offline.readers.workbooks import read_workbook

        return read_workbook(path, settings, maker)
    from serve_app.offline.readers.binary import read_array, read_parquet

    return read_array(path) if extension == ".npy" else read_parquet(path, maker)
