"""Looking at a job without running it, and telling the user about bad rows."""

import sys
from collections.abc import Iterable
from itertools import islice

from serve_app.errors import GptjError
from serve_app.model.machine.nvidia import use_gpu
from serve_app.offline.answering.results import Record
from serve_app.offline.answering.translation import Translator
from serve_app.offline.job import Job
from serve_app.offline.readers import read_rows
from serve_app.offline.readers.rows import Notify
from serve_app.offline.tuning import requiring_use
from serve_app.offline.writers.destination import Destination
from serve_app.offline.writers.formats import json_line
from serve_app.settings.resolve import resolve

_FAILURES_SHOWN = 5


def show_rows(job: Job, notify: Notify) -> int:
    """Print each row as a line of JSON. Returns how many are bad."""
    bad = 0
    for index, row in enumerate(read_rows(job, notify)):
        shown: Record = {"index": index, "id": row.id}
        if row.error:
            bad += 1
            shown |= {"line": row.line, "error": row.error}
        else:
            shown |= {"context": row.context} if row.context else {}
            content = {"messages": row.messages} if row.messages else {"prompt": row.prompt}
            shown |= row.call or content | row.options
        shown |= {"kept": row.kept} if row.kept else {}
        print_exactly(json_line(shown))
    return bad


def validate(job: Job, notify: Notify) -> int:
    """Check the output's place, each row and each tensor. Returns how many rows are bad."""
    if job.settings.output is not None:
        Destination(job, job.settings.output).check_free(job.settings.overwrite)
    rows = sum(1 for _ in requiring_use(job, read_rows(job, notify)))

    from serve_app.loading import prepare
    from serve_app.offline.answering.openai_calls import OpenAiCalls

    info, parts = prepare(
        resolve(job.engine, gpu=job.engine.device == "auto" and use_gpu(job.engine))
    )
    translator = Translator(job, info)
    calls = OpenAiCalls(job, info)
    bad = 0
    for index, row in enumerate(read_rows(job, lambda _: None)):
        try:
            if row.error:
                raise GptjError(row.error)
            if row.call:
                calls.check(row, translator.seed_of(index))
            else:
                translator.requests(index, row)
        except GptjError as error:
            bad += 1
            notify(f"line {row.line}: {error}")
    for _ in parts:
        pass
    notify(f"The options and {info.name} are valid, as are {rows - bad} of {rows} rows.")
    return bad


def report_failures(failures: Iterable[Record], count: int, notify: Notify) -> None:
    for record in islice(failures, _FAILURES_SHOWN):
        notify(f"line {record['line']}: {record['error']}")
    if count > _FAILURES_SHOWN:
        notify(f"... and {count - _FAILURES_SHOWN} more.")


def print_exactly(text: str) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(text.encode())
