"""Runs a batch job: begins or resumes its journal, computes the rest, and writes the output."""

import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from serve_app.checkpoints.identity import identify
from serve_app.errors import GptjError, UnavailableError
from serve_app.offline.answering.results import Reply, Result, RowBundle
from serve_app.offline.answering.translation import Translator
from serve_app.offline.checks import (
    print_exactly,
    report_failures,
    requiring_use,
    show_rows,
    validate,
)
from serve_app.offline.job import Job
from serve_app.offline.progress import Progress
from serve_app.offline.resuming.identity import (
    LATER_SETTINGS,
    differences,
    job_identity,
    model_identity,
)
from serve_app.offline.resuming.journal import Journal, JournalError
from serve_app.offline.resuming.migration import as_begun
from serve_app.offline.resuming.states import StateFiles, lay_out
from serve_app.offline.rows import job_rows
from serve_app.offline.writers.destination import Destination
from serve_app.offline.writers.formats import Finished
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.perplexity import PerplexityMeter
from serve_app.tables.rows import InputError, Notify

_PRINTED = ("text", "perplexity", "embedding", "label", "score", "probabilities")
"""With no output file, the first of these fields that a record has is printed."""


class Engines(Protocol):
    """The running engine or pool of engines that answers a job's rows."""

    processor: InputProcessor
    bundle_rows: int

    def run(self, bundles: Iterator[RowBundle], most: int | None = None) -> Iterator[Reply]:
        """Yield a reply for each bundle of rows, in any order.

        With `most`, an engine works on no more than that many bundles at once.
        """


Start = Callable[[Job, int], AbstractContextManager[Engines]]
"""Starts the engines, given the job and the number of rows that are left."""


def run_job(job: Job, notify: Notify, start: Start) -> int:
    """Run the job, and return the number of rows that failed.

    `start` is called only if some row still needs the model.
    """
    try:
        if job.settings.show_rows:
            return show_rows(job, notify)
        if job.settings.validate_only:
            return validate(job, notify)
        if job.settings.output is not None:
            return _Run(job, job.settings.output, notify, start).finish()
        with tempfile.TemporaryDirectory() as scratch:
            return _Run(job, f"{scratch}/results.jsonl", notify, start).finish()
    except BrokenPipeError:
        raise
    except (OSError, sqlite3.OperationalError) as error:
        raise GptjError(f"a file cannot be read or written: {error}") from None


class _Run:
    def __init__(self, job: Job, output: str, notify: Notify, start: Start) -> None:
        self.job = job
        self.notify = notify
        self.start = start
        self.destination = Destination(job, output)
        self.journal = Journal(self.destination.work)

    def finish(self) -> int:
        journal = self.journal
        destination = self.destination
        done = False
        try:
            destination.check_free(destination.may_replace(journal))
            self._begin_or_resume()
            if (counts := journal.counts()).finished < counts.rows:
                self._compute()
            failed = self._deliver()
            done = True
            return failed
        except (KeyboardInterrupt, SystemExit, UnavailableError, OSError):
            if self._has_work_to_lose():
                self.notify("Stopped. The same command carries on from here.")
            raise
        finally:
            keep = not done and self._has_work_to_lose()
            journal.close()
            if not keep:
                shutil.rmtree(destination.work)

    def _has_work_to_lose(self) -> bool:
        """Return True if the journal holds a result that a model computed.

        The model's identity is stored with the first such result, so this looks for that.
        """
        return self.journal.fact("model") is not None

    def _begin_or_resume(self) -> None:
        journal = self.journal
        if self._has_work_to_lose():
            then = LATER_SETTINGS | journal.fact("identity")
            job, now = as_begun(self.job, then, journal.fact("model"))
            changed = differences(then, _seeded(now, then["seed"]))
            changed = changed or differences(journal.fact("files") or {}, identify(job.engine))
            if not changed:
                self.job = job
                self._use_seed(then["seed"])
                counts = journal.counts()
                self.notify(f"Resuming: {counts.finished} of {counts.rows} rows are finished.")
                return
            if not self.job.settings.overwrite:
                raise _changed(journal.folder, changed)
            self.notify(f"Starting over, as these changed: {', '.join(changed)}.")
        identity = _seeded(job_identity(self.job), secrets.randbits(63))
        self._use_seed(identity["seed"])
        rows = requiring_use(self.job, job_rows(self.job, self.notify))
        journal.begin(identity, rows, self.job.settings.task)
        counts = journal.counts()
        report_failures(journal.failures(), counts.failed, self.notify)
        if counts.failed == counts.rows:
            raise InputError(f"no row of {self.job.settings.input or '--text'} can be read")

    def _use_seed(self, seed: int) -> None:
        self.job = replace(self.job, options=self.job.options.but(seed=seed))

    def _compute(self) -> None:
        journal = self.journal
        counts = self.journal.counts()
        progress = Progress(self.job.settings, counts, self.notify)
        files_before = identify(self.job.engine)
        with self.start(self.job, counts.rows - counts.finished) as engines:
            info = engines.processor.info
            # This raises if the job's options do not suit the model.
            translator = Translator(self.job, engines.processor)
            # Only now is the default model known.
            files = identify(info.settings)
            model = model_identity(self.job, info)
            if changed := differences(files_before, files):
                raise GptjError(
                    f"{', '.join(changed)} changed while loading; run the command again"
                )
            then = (journal.fact("files") or {}) | (journal.fact("model") or {})
            if changed := differences(then, files | model):
                raise _changed(journal.folder, changed)
            self.notify(f"Running {info.name} in {info.dtype} on {info.device}.")
            resolved = {"model": info.name, "revision": info.settings.revision, "dtype": info.dtype}
            unsaved = journal.fact("files") is None or not self._has_work_to_lose()
            bundles = journal.pending(engines.bundle_rows)
            if states := self._state_files(translator, info):
                replies = engines.run(states.split(bundles), states.bundles_per_engine)
            else:
                replies = engines.run(bundles)
            with progress:
                for reply in replies:
                    if unsaved:
                        journal.set_fact("resolved", resolved)
                        journal.set_fact("files", files)
                        journal.set_fact("model", model)
                        unsaved = False
                    if states:  # A row counts as finished only once its states are on the disk.
                        states.write(reply.results)
                    journal.add(reply.results)
                    progress.add(reply.results, reply.engine_seconds)
        if (counts := journal.counts()).finished < counts.rows:
            raise JournalError(
                f"{counts.rows - counts.finished} rows were not answered; run the command again"
            )
        self.notify(progress.summary())

    def _state_files(self, translator: Translator, info: ModelInfo) -> StateFiles | None:
        """Lay out or reopen the arrays of --hidden-states, and check the disk's room for them."""
        journal = self.journal
        if not self.job.settings.hidden_states:
            return None
        if self._has_work_to_lose():
            states = StateFiles(journal.states)
            states.require_space()
            return states
        counts = (translator.state_positions(index, row) for index, row in journal.rows())
        about = {"model": info.name} | translator.describe_states()
        lay_out(journal.states, counts, info.config.width, about)
        states = StateFiles(journal.states)
        states.write(Result(record["index"], [record]) for record in journal.failures())
        return states

    def _deliver(self) -> int:
        """Print the results or write the output files. Return the number of failed rows."""
        journal = self.journal
        destination = self.destination
        counts = journal.counts()
        if self.job.settings.output is None:
            settings = self.job.settings
            for record in Finished(journal, settings.task, 0, settings.batch_size).records():
                if shown := [record[name] for name in _PRINTED if name in record]:
                    print_exactly(f"{shown[0]}\n")
        else:
            resolved = self.job.engine.but(**journal.fact("resolved"))
            destination.publish(journal, replace(self.job, engine=resolved).params())
            self.notify(f"Wrote {counts.rows} rows to {destination.path}.")
            if self.job.settings.hidden_states:
                self.notify(f"Their hidden states are in {destination.states}.")
        if self.job.settings.score and self.job.settings.output and counts.failed < counts.rows:
            self.notify(_overall_score(journal))
        if counts.failed:
            place = destination.errors if destination.errors.exists() else "the output"
            self.notify(f"{counts.failed} of {counts.rows} rows failed; see {place}.")
            report_failures(journal.failures(), counts.failed, self.notify)
        return counts.failed


def _overall_score(journal: Journal) -> str:
    meter = PerplexityMeter()
    for (record,) in journal:
        meter.add(record.get("token_logprobs", ()))
    return f"Overall perplexity: {meter.estimate()}, over {meter.tokens:,} tokens."


def _seeded(identity: dict[str, Any], unless_given: int) -> dict[str, Any]:
    """Return the job's identity with `unless_given` as its seed, if the user gave none."""
    return identity | ({"seed": unless_given} if identity["seed"] is None else {})


def _changed(folder: Path, changed: list[str]) -> JournalError:
    return JournalError(
        f"cannot resume the job in {folder}, as these changed: {', '.join(changed)}. "
        "Restore them, or delete that folder to start over"
    )
