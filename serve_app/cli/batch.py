"""`gptj batch`."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.flags import with_flags
from serve_app.errors import say
from serve_app.offline.settings import NOT_JOB_OPTIONS, OUTPUT_HELP, JobSettings
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from serve_app.tables.settings import INPUT_HELP

if TYPE_CHECKING:
    from serve_app.offline.job import Job
    from serve_app.offline.run import Engines

SOME_ROWS_FAILED = 3


@with_flags(JobSettings, Options, EngineSettings, skip=("input", "output", *NOT_JOB_OPTIONS))
def batch(
    source: Annotated[str | None, typer.Argument(metavar="INPUT", help=INPUT_HELP)] = None,
    target: Annotated[str | None, typer.Argument(metavar="OUTPUT", help=OUTPUT_HELP)] = None,
    params: Annotated[
        str | None, typer.Option(help="A YAML file of options, which flags override.")
    ] = None,
    **given: Any,
) -> None:
    """Run a file of prompts. The same command resumes a job that was stopped."""
    from serve_app.offline.job import load_job
    from serve_app.offline.run import run_job

    if "text" in given and target is None:
        source, target = None, source
    paths = {name: path for name, path in (("input", source), ("output", target)) if path}
    if run_job(load_job(given | paths, params), say, _start):
        raise typer.Exit(SOME_ROWS_FAILED)


def _start(job: "Job", rows: int) -> AbstractContextManager["Engines"]:
    from serve_app.offline.pool.local import needs_ray, start_engine

    if not needs_ray(job):
        return start_engine(job)
    from serve_app.offline.pool.pipeline import start_engines

    return start_engines(job, rows)
