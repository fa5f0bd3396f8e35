"""The progress bar, the step log, TensorBoard and the closing summary."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from rich import progress
from rich.console import Console

from serve_app.offline.answering.results import Result
from serve_app.offline.resuming.journal import Counts
from serve_app.offline.settings import JobSettings
from serve_app.tables.rows import Notify

_RECENT_SECONDS = 10


class Totals(NamedTuple):
    """A snapshot of the rows and tokens finished so far, not counting those before a resume."""

    time: float
    rows: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0

    def rates(self, since: "Totals") -> dict[str, float]:
        seconds = max(self.time - since.time, 1e-9)
        return {
            "requests/s": (self.rows - since.rows) / seconds,
            "new tokens/s": (self.new_tokens - since.new_tokens) / seconds,
            "prompt tokens/s": (self.prompt_tokens - since.prompt_tokens) / seconds,
        }


class Progress:
    """Reports a job's progress and throughput.

    Rates leave out rows that were finished before a resume, and are timed from when the first
    engine was ready.
    """

    def __init__(
        self,
        settings: JobSettings,
        counts: Counts,
        notify: Notify,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.counts = counts
        self.notify = notify
        self.clock = clock
        self._start = Totals(clock())
        self._recent = deque([self._start])
        self._step = counts.finished // settings.batch_size
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=console,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("loading", total=counts.rows, completed=counts.finished)
        self._board = None

    def __enter__(self) -> Self:
        if self.settings.tensorboard:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(self.settings.tensorboard, flush_secs=10)
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        if self._board:
            self._board.close()

    def add(self, results: list[Result], engine_seconds: float) -> None:
        """Count finished rows. `engine_seconds` is how long their engine has been ready."""
        now = self.clock()
        last = self._recent[-1]
        if not last.rows:
            self._recent[0] = self._start = Totals(now - engine_seconds)
        totals = Totals(
            now,
            last.rows + len(results),
            last.prompt_tokens + sum(result.prompt_tokens for result in results),
            last.new_tokens + sum(result.new_tokens for result in results),
        )
        self._recent.append(totals)
        while self._recent[1].time < now - _RECENT_SECONDS:
            self._recent.popleft()
        current = totals.rates(self._recent[0])
        overall = totals.rates(self._start)
        rates = f"{current['requests/s']:.2f} rows/s now, {overall['requests/s']:.2f} overall"
        finished = self.counts.finished + totals.rows
        self._bar.update(self._task, completed=finished, description=rates)
        if (step := self._step_to_report(finished)) is None:
            return
        if self.settings.log_steps:
            self.notify(f"Step {step}: {finished} of {self.counts.rows} rows, {rates}")
        if self._board:
            for span, values in (("current", current), ("overall", overall)):
                for name, value in values.items():
                    tag = name.replace("/s", " per second").replace(" ", "_")
                    self._board.add_scalar(f"{span}/{tag}", value, step)

    def _step_to_report(self, finished: int) -> int | None:
        """Return the current step's number if --log-steps makes it due, or else None.

        A step here is --batch-size rows, not an engine step. The job's last step is always due.
        """
        size = self.settings.batch_size
        every = self.settings.log_steps or 1
        if finished == self.counts.rows:
            return math.ceil(finished / size)
        previous = self._step
        self._step = finished // size
        return self._step if self._step // every > previous // every else None

    def summary(self) -> str:
        totals = self._recent[-1]
        rates = ", ".join(f"{rate:.2f} {name}" for name, rate in totals.rates(self._start).items())
        return f"Ran {totals.rows} rows in {totals.time - self._start.time:.2f} s: {rates}."
