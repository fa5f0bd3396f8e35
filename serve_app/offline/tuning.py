"""Refuses a job that loads adapters or soft prompts, and would then run on the bare model."""

from collections.abc import Iterable, Iterator

from serve_app.checkpoints.adapters.places import listed_adapters
from serve_app.errors import SettingsError
from serve_app.offline.job import Job
from serve_app.offline.readers.rows import Row

_MOST_LISTED = 20


def requiring_use(job: Job, rows: Iterable[Row]) -> Iterator[Row]:
    """The same rows. After the last, it raises if none picked what the job loads for them."""
    names = list(listed_adapters(job.engine))
    # One that the job picks for all its rows is checked when the model is.
    adapters_idle = bool(names) and job.options.adapter is None
    prompts_idle = bool(job.engine.soft_prompts) and job.options.soft_prompt is None
    any_readable = False
    for row in rows:
        fields = row.call["body"] if row.call else row.options
        if any(fields.get(field) in names for field in ("adapter", "adapter_id", "model")):
            adapters_idle = False
        if fields.get("soft_prompt") is not None:
            prompts_idle = False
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
