"""Reads a job's rows, and fails each row that the job's settings cannot answer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from serve_app.errors import RequestError
from serve_app.offline.job import Job
from serve_app.protocol.fields.translate import FOREIGN_FIELDS
from serve_app.protocol.options import READING_OPTIONS
from serve_app.tables.inputs import read_rows
from serve_app.tables.row_maker import RowMaker, RowSpec, with_data_advice
from serve_app.tables.rows import OPTION_FIELDS, Notify, Row, bare_row
from serve_app.tables.settings import is_workbook

_FIELDS_WITHOUT_GENERATING = frozenset({"truncate_prompt_tokens", "adapter_id", *READING_OPTIONS})
_OPENAI_ROUTES = ("/v1/completions", "/v1/chat/completions")
_WHOLE_REPLY_ROUTES = ("/v1/responses", "/v1/embeddings", "/classify")
"""Routes whose replies do not fit our records, and so need --openai-output."""


def job_rows(job: Job, notify: Notify) -> Iterator[Row]:
    """Yield the rows of the job's input, or the one row of --text."""
    settings = job.settings
    if settings.input is None:
        RowMaker(settings, _spec(job), notify).check_columns("--text")
        rows = iter([bare_row(1, settings.text)])
    else:
        rows = read_rows(settings.input, settings, _spec(job), notify, settings.row_limit)
    for row in rows:
        try:
            _check(job, row)
        except RequestError as error:
            message = "; ".join(filter(None, [row.error, str(error)]))
            row = replace(row, error=message, call=None, options={})
        yield row


def _spec(job: Job) -> RowSpec:
    settings = job.settings
    generates = settings.task == "generate"
    fields = OPTION_FIELDS | FOREIGN_FIELDS if generates else _FIELDS_WITHOUT_GENERATING
    return RowSpec(
        fields=fields | {"context"} if settings.score else fields,
        pairs=settings.score,
        continuation=settings.continuation_field,
        defaults=job.given_options,
        messages=generates or settings.score or settings.reads_states,
        calls=generates,
        keep=settings.keep,
        keep_all=settings.keeps_all,
        keep_formats=is_workbook(settings.output),
    )


def _check(job: Job, row: Row) -> None:
    if row.call:
        _check_call(job, **row.call)
    elif job.settings.openai_output:
        raise RequestError("custom_id", "and body are needed for --openai-output")
    elif job.settings.continuation_field and not (row.context or row.error):
        raise RequestError(
            job.settings.continuation_field, "must follow a prompt that is not empty"
        )
    elif "adapter" in row.options and not job.engine.adapters:
        raise with_data_advice(RequestError("adapter", "needs --adapters"))


def _check_call(job: Job, url: Any, body: Any) -> None:
    if job.settings.choice or job.settings.logits:
        raise RequestError("body", "takes neither --choice nor --logits")
    routes = (*_OPENAI_ROUTES, *_WHOLE_REPLY_ROUTES)
    if url not in routes:
        raise RequestError("url", f"must be {' or '.join(routes)}, not {url!a:.60}")
    if url in _WHOLE_REPLY_ROUTES and not job.settings.openai_output:
        raise RequestError("url", f"{url} needs --openai-output")
    if not isinstance(body, dict):
        raise RequestError("body", "must be an object")
