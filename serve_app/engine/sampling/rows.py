"""Describes the rows of logits that a step samples from, and selects subsets of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.request_state import MaskKey, RequestState
from serve_app.engine.sampling.params import Params
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.transfer import upload


class LogitRow(NamedTuple):
    """One row of logits to sample, for the token after a sequence and its `draft` tokens.

    A sequence with a draft of n tokens has n + 1 rows, whose `draft` has 0 to n of those tokens.
    """

    place: int
    """The row's index in the logits."""
    sequence: Sequence
    draft: list[int]

    @property
    def state(self) -> RequestState:
        return self.sequence.state

    @property
    def generated(self) -> int:
        """The number of generated and draft tokens before this row's token."""
        return len(self.sequence.tokens) + len(self.draft) - self.state.prompt_end

    @property
    def output(self) -> list[int]:
        """The generated and draft tokens before this row's token."""
        return self.sequence.tokens[self.state.prompt_end :] + self.draft

    @property
    def mask_key(self) -> MaskKey:
        return MaskKey(self.sequence.index, tuple(self.draft))

    @property
    def logprob(self) -> float:
        """The summed log-probability of the tokens that the sequence has generated."""
        if search := self.state.beam_search:
            return search.scores[self.sequence.index]
        assert self.sequence.choice
        return self.sequence.choice.logprob


@dataclass
class LogitRows:
    """All the rows that a step samples, or a slice of them, as parallel arrays."""

    sequences: list[Sequence]
    params: Params
    generated: NDArray[np.int64]
    """For each row, the number of generated and draft tokens before its token."""
    drafts: dict[int, list[int]]
    """Maps the index of each row that follows draft tokens to those tokens."""

    def __len__(self) -> int:
        return len(self.sequences)

    def sliced(self, start: int, end: int) -> "LogitRows":
        if end - start == len(self):
            return self
        drafts = {place - start: own for place, own in self.drafts.items() if start <= place < end}
        own = slice(start, end)
        return LogitRows(self.sequences[own], self.params[own], self.generated[own], drafts)

    def processed(self) -> list[LogitRow]:
        """Return the rows that have penalties, biases, bans, token masks or KoboldAI's stages."""
        places = self.params["processed"].nonzero()[0].tolist()
        return [LogitRow(n, self.sequences[n], self.drafts.get(n, [])) for n in places]


def some_rows(values: Tensor, chosen: NDArray[np.bool_]) -> Tensor:
    """Return the rows of `values` where `chosen` is true.

    If it is true everywhere, `values` itself is returned and not a copy, which saves a kernel.
    """
    if chosen.all():
        return values
    return values.index_select(0, upload(np.flatnonzero(chosen), values.device))


def set_rows(values: Tensor, chosen: NDArray[np.bool_], rows: Tensor) -> Tensor:
    """Return `values` with its chosen rows replaced by `rows`.

    The result may be either tensor, and `values` may be changed in place.
    """
    if chosen.all():
        return rows
    return values.index_copy_(0, upload(np.flatnonzero(chosen), values.device), rows)
