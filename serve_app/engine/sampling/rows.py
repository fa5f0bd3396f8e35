"""The rows of logits that a step samples from, and ways to work on some of them."""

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
    """One row of logits: the choice of what follows a sequence and part of its draft."""

    place: int
    sequence: Sequence
    draft: list[int]

    @property
    def state(self) -> RequestState:
        return self.sequence.state

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) + len(self.draft) - self.state.prompt_end

    @property
    def output(self) -> list[int]:
        return self.sequence.tokens[self.state.prompt_end :] + self.draft

    @property
    def mask_key(self) -> MaskKey:
        return MaskKey(self.sequence.index, tuple(self.draft))

    @property
    def logprob(self) -> float:
        """Of all that the sequence has generated."""
        if search := self.state.beam_search:
            return search.scores[self.sequence.index]
        assert self.sequence.choice
        return self.sequence.choice.logprob


@dataclass
class LogitRows:
    """Every row that a step samples, or a slice of them."""

    sequences: list[Sequence]
    params: Params
    generated: NDArray[np.int64]
    """How many new tokens come before the one that each row chooses."""
    drafts: dict[int, list[int]]
    """For a row that follows draft tokens, those tokens."""

    def __len__(self) -> int:
        return len(self.sequences)

    def sliced(self, start: int, end: int) -> "LogitRows":
        if end - start == len(self):
            return self
        drafts = {place - start: own for place, own in self.drafts.items() if start <= place < end}
        own = slice(start, end)
        return LogitRows(self.sequences[own], self.params[own], self.generated[own], drafts)

    def processed(self) -> list[LogitRow]:
        places = self.params["processed"].nonzero()[0].tolist()
        return [LogitRow(n, self.sequences[n], self.drafts.get(n, [])) for n in places]


def some_rows(values: Tensor, chosen: NDArray[np.bool_]) -> Tensor:
    """The chosen rows. If all are, it is the same tensor, and nothing is launched."""
    if chosen.all():
        return values
    return values.index_select(0, upload(np.flatnonzero(chosen), values.device))


def set_rows(values: Tensor, chosen: NDArray[np.bool_], rows: Tensor) -> Tensor:
    """`values` with its chosen rows replaced. Use the result, which may be either argument."""
    if chosen.all():
        return rows
    return values.index_copy_(0, upload(np.flatnonzero(chosen), values.device), rows)
