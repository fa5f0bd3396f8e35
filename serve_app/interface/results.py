"""Gathers a call's answers in the order of its inputs, with a progress bar for a long list."""

from collections.abc import Iterable
from typing import Any, Self

from tqdm import tqdm

from serve_app.protocol.calls.types import Answer, ModelCall

_FEWEST_INPUTS_FOR_A_BAR = 32


class Results:
    """The result for each input of one unstreamed call. Use it as a context manager."""

    def __init__(self, call: ModelCall, progress: bool) -> None:
        self.values: list[Any] = [None] * call.total
        self._bar = None
        if progress and call.total >= _FEWEST_INPUTS_FOR_A_BAR:
            # With `disable=None`, tqdm draws only if standard error is a terminal.
            self._bar = tqdm(total=call.total, desc=call.method, leave=False, disable=None)

    def add(self, answers: Iterable[Answer]) -> None:
        for index, value in answers:
            self.values[index] = value
            if self._bar is not None:
                self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
