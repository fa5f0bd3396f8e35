"""Publishes a job's files. Each appears whole, and none replaces another without --overwrite."""

import os
import re
import shutil
from pathlib import Path

from serve_app.errors import SettingsError
from serve_app.offline.job import Job
from serve_app.offline.resuming.journal import Journal, JournalError
from serve_app.offline.resuming.states import ABOUT_FILE, OFFSETS_FILE, STATES_FILE
from serve_app.offline.writers import formats


def _write_workbook(results: formats.Finished, path: Path) -> None:
    from serve_app.offline.writers.workbooks import write_workbook  # openpyxl is slow to import.

    write_workbook(results, path)


_BY_EXTENSION: dict[str, formats.Writer] = {
    ".jsonl": formats.write_json_lines,
    ".ndjson": formats.write_json_lines,
    ".parquet": formats.write_parquet,
    ".csv": formats.write_csv,
    ".xlsx": _write_workbook,
    ".npy": formats.write_array,
}
_WITH_ERRORS = (
    formats.write_json_lines,
    formats.write_parquet,
    formats.write_csv,
    formats.write_openai,
    _write_workbook,
)
"""The writers whose formats have room for error records and kept columns."""
_WITH_LOGPROBS = (formats.write_json_lines, formats.write_parquet)
_OUR_FILE = re.compile(r"(prediction|row)_\d+\.npz")
_OUR_STATES = re.compile("|".join(map(re.escape, (STATES_FILE, OFFSETS_FILE, ABOUT_FILE))))
_OUR_WORK = re.compile(r"journal\.sqlite.*|logits|states|finished")


class Destination:
    """The path of a job's output, and of the journal, params, errors and arrays beside it."""

    def __init__(self, job: Job, name: str) -> None:
        self.settings = job.settings
        given = Path(name).expanduser()
        self.path = given.resolve()
        self.write = _choose_writer(given, name.endswith(("/", os.sep)), job)
        self.work, self.params, self.errors, self.logits, self.states = (
            Path(f"{self.path}.{suffix}")
            for suffix in ("partial", "params.yaml", "errors.jsonl", "logits", "states")
        )
        source = job.settings.input and Path(job.settings.input).expanduser().resolve()
        if source in (self.path, self.errors):
            raise SettingsError(f"{source} is the input, and the output would replace it")
        _require_ours(self.work, _OUR_WORK)

    def check_free(self, may_replace: bool) -> None:
        """Raise SettingsError if the output would replace something that it may not."""
        for path in (self.path, self.logits, self.states):
            if not path.exists():
                continue
            if path.is_dir() or path != self.path:
                _require_ours(path, _OUR_STATES if path == self.states else _OUR_FILE)
            elif not path.is_file():
                raise SettingsError(f"{path} is not a regular file")
            if not may_replace and (path.is_file() or any(path.iterdir())):
                raise SettingsError(f"{path} already exists; --overwrite replaces it")

    def publish(self, journal: Journal, params: str) -> None:
        """Write the output files and move them into place. A kill at any point can be resumed."""
        settings = self.settings
        staged = self.work / "finished"
        _remove(staged)
        staged.mkdir()
        end_token = journal.fact("model")["the shape"]["eos_token_id"]
        finished = formats.Finished(
            journal, settings.task, end_token, settings.batch_size, settings.choice
        )
        self.write(finished, staged / "output")
        (staged / "params").write_text(params, encoding="utf-8")
        if self.write not in _WITH_ERRORS and journal.counts().failed:
            with (staged / "errors").open("w", encoding="utf-8") as file:
                file.writelines(map(formats.json_line, journal.failures()))
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("r+b") as written:
                os.fsync(written.fileno())

        self.check_free(self.may_replace(journal))
        if settings.logits and not journal.fact("publishing"):
            journal.logits.mkdir(exist_ok=True)
        states = journal.states
        if journal.fact("publishing") and not states.exists():
            states = self.states
        if settings.hidden_states and not (states / STATES_FILE).exists():
            raise JournalError(f"{states} has lost its arrays; delete {self.work} to start over")
        journal.set_fact("publishing", str(self.path))
        if journal.logits.exists() or not settings.logits:
            _move(journal.logits, self.logits)
        if journal.states.exists() or not settings.hidden_states:
            _move(journal.states, self.states)
        _move(staged / "errors", self.errors)
        _move(staged / "params", self.params)
        _move(staged / "output", self.path)

    def may_replace(self, journal: Journal) -> bool:
        """Return True with --overwrite, or if this job was stopped while it published the
        output.
        """
        return self.settings.overwrite or journal.fact("publishing") == str(self.path)


def _choose_writer(path: Path, as_folder: bool, job: Job) -> formats.Writer:
    extension = path.suffix.lower()
    if as_folder or path.is_dir() or not extension:
        write: formats.Writer = formats.write_predictions
    elif extension in _BY_EXTENSION:
        write = _BY_EXTENSION[extension]
    else:
        raise SettingsError(
            f"{path}: the output's name must end in one of {', '.join(_BY_EXTENSION)}, "
            "or in / for a folder of prediction_<step>.npz"
        )
    if job.options.logprobs is not None and write not in _WITH_LOGPROBS:
        raise SettingsError("--logprobs needs a .jsonl or .parquet output")
    if job.settings.hidden_states and write not in _WITH_ERRORS:
        raise SettingsError(
            "--hidden-states needs a .jsonl, .parquet, .csv or .xlsx output, for the rows' ids and "
            "errors. The arrays are written beside it, to OUTPUT.states/"
        )
    if job.settings.lens and write is not formats.write_json_lines:
        raise SettingsError("--lens needs a .jsonl output")
    if job.settings.embed and write is _write_workbook:
        raise SettingsError(
            "a vector is too long for a cell: use a .parquet, .npy or .jsonl output"
        )
    if job.settings.token_ids and write is not formats.write_csv:
        raise SettingsError("--token-ids needs a .csv output")
    if job.settings.openai_output:
        if write is not formats.write_json_lines:
            raise SettingsError("--openai-output needs a .jsonl output")
        return formats.write_openai
    if (job.settings.keep or job.settings.keep_all) and (
        job.settings.token_ids or write not in _WITH_ERRORS
    ):
        raise SettingsError("kept columns need a .jsonl, .parquet, .csv or .xlsx output of records")
    return formats.write_token_csv if job.settings.token_ids else write


def _require_ours(folder: Path, names: re.Pattern[str]) -> None:
    """Raise SettingsError if a folder holds anything but a job's files, which match `names`.

    Such a folder is replaced whole, so any other file in it would be lost.
    """
    if not folder.exists():
        return
    if not folder.is_dir():
        raise SettingsError(f"{folder} is in the way; move it or choose another output")
    for entry in folder.iterdir():
        if not names.fullmatch(entry.name) and entry.name != ".DS_Store":
            raise SettingsError(
                f"{folder} holds {entry.name!r}, which no job wrote; choose another output"
            )


def _move(source: Path, target: Path) -> None:
    """Replace `target` with `source`. With no source, delete an earlier output's `target`."""
    if not (source.is_file() and target.is_file()):
        _remove(target)
    if source.exists():
        source.replace(target)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
