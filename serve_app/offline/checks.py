"""`--show-rows`, `--validate-only`, and the checks that run before a job's model loads."""

import sys
from collections.abc import Iterable, Iterator

from serve_app.checkpoints.adapters.places import listed_adapters
from serve_app.errors import GptjError, SettingsError
from serve_app.model.machine.nvidia import use_gpu
from serve_app.offline.answering.results import Record
from serve_app.offline.answering.translation import Translator
from serve_app.offline.job import Job
from serve_app.offline.resuming.states import require_space, state_bytes
from serve_app.offline.rows import job_rows
from serve_app.offline.writers.destination import Destination
from serve_app.offline.writers.formats import json_line
from serve_app.protocol.input_processor import InputProcessor
from serve_app.settings.resolve import resolve
from serve_app.tables.rows import Notify, Row, report_bad_rows

_MOST_LISTED = 20


def show_rows(job: Job, notify: Notify) -> int:
    """Print each row as a line of JSON, and return the number of bad rows."""
    bad = 0
    for index, row in enumerate(job_rows(job, notify)):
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
    """Check the output path, the rows and the checkpoint's tensors. Return the bad rows' count."""
    if job.settings.output is not None:
        Destination(job, job.settings.output).check_free(job.settings.overwrite)
    rows = sum(1 for _ in requiring_use(job, job_rows(job, notify)))

    from serve_app.loading import prepare
    from serve_app.offline.answering.openai_calls import OpenAiCalls

    info, parts = prepare(
        resolve(job.engine, gpu=job.engine.device == "auto" and use_gpu(job.engine))
    )
    translator = Translator(job, InputProcessor(info))
    calls = OpenAiCalls(job, info)
    bad = positions = 0
    for index, row in enumerate(job_rows(job, lambda _: None)):
        if job.settings.hidden_states:
            positions += translator.state_positions(index, row)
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
    if positions:
        layers = len(translator.describe_states()["layers"])
        size = state_bytes(layers, positions, info.config.width)
        notify(f"The hidden states will take {size / 1e6:,.1f} MB.")
        if job.settings.output is not None:
            require_space(Destination(job, job.settings.output).work, size)
    for _ in parts:
        pass
    notify(f"The options and {info.name} are valid, as are {rows - bad} of {rows} rows.")
    return bad


def report_failures(failures: Iterable[Record], count: int, notify: Notify) -> None:
    report_bad_rows(((record["line"], record["error"]) for record in failures), count, notify)


def print_exactly(text: str) -> None:
    """Write text to standard output in UTF-8, whatever the locale."""
    sys.stdout.buffer.write(text.encode())


def requiring_use(job: Job, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows, then raise SettingsError if none used its adapters, soft prompts or vectors.

    The base model would otherwise answer every row with no sign of the mistake.
    """
    names = list(listed_adapters(job.engine))
    # An adapter or soft prompt that the job sets for all rows is checked once the model loads.
    adapters_idle = bool(names) and job.options.adapter is None
    prompts_idle = bool(job.engine.soft_prompts) and job.options.soft_prompt is None
    vectors_idle = bool(job.engine.vectors) and not job.options.interventions
    any_readable = False
    for row in rows:
        fields = row.call["body"] if row.call else row.options
        if any(fields.get(field) in names for field in ("adapter", "adapter_id", "model")):
            adapters_idle = False
        if fields.get("soft_prompt") is not None:
            prompts_idle = False
        if fields.get("interventions"):
            vectors_idle = False
        any_readable = any_readable or not row.error
        yield row
    if any_readable and adapters_idle:
        listed = ", ".join(names[:_MOST_LISTED])
        raise SettingsError(
            f"no row uses any of the adapters ({listed}), so the base model would answer them all. "
            f"Add --adapter {names[0]}, give the rows an adapter field, or leave the adapters out"
        )
    if any_readable and prompts_idle:
        raise SettingsError(
            "no row uses any of the soft prompts, so the base model would answer them all. Add "
            "--soft-prompt NAME, give the rows a soft_prompt field, or leave the soft prompts out"
        )
    if any_readable and vectors_idle:
        raise SettingsError(
            "no row uses any of the vectors, so the unchanged model would answer them all. Add "
            "--interventions, give the rows an interventions field, or leave the vectors out"
        )
