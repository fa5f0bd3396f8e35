"""Gathers one step's reads and edits of the residual stream, and hands out the states it read."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.request_state import RequestState
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.residual import Edit, Read, Taps
from serve_app.model.runner import ModelRunner, prompt_logit_rows
from serve_app.model.transfer import download
from serve_app.protocol.residual import LensTokens


class _Kind(NamedTuple):
    """What is wanted of some rows. The rows of one kind are read together, for all requests."""

    layers: tuple[int, ...]
    lens: int


class _Claim(NamedTuple):
    """The rows that one request reads."""

    state: RequestState
    rows: list[int]
    place: int | None
    """The index among the step's samples if this is a new token's row, or None in a prompt."""


class StepTaps:
    """The `Taps` of one step, with a record of which request each state that it reads goes to."""

    def __init__(self) -> None:
        self._edits: list[Edit] = []
        self._claims: dict[_Kind, list[_Claim]] = defaultdict(list)
        self._downloads: list[list[Tensor]] = []
        self.new_states: dict[int, NDArray[np.float32]] = {}
        """Maps a sample's index to the states that it came from. `collect` fills this."""

    def add_sequence(self, sequence: Sequence, start: int, end: int, first_row: int) -> None:
        """Add a sequence's positions `start` to `end`, which are the rows from `first_row` on."""
        state = sequence.state
        if state.changes:
            self._edits += state.changes.edits(start, end, first_row)
        reader = state.reader
        if reader and sequence is state.sequences[0] and (positions := reader.take_until(end)):
            rows = [position - start + first_row for position in positions]
            kind = _Kind(reader.reading.layers, reader.reading.lens)
            self._claims[kind].append(_Claim(state, rows, None))

    def add_sample(self, state: RequestState, place: int, row: int) -> None:
        """Add the row that sample number `place` comes from, if its request wants its states."""
        if state.reader and state.reader.reading.new_tokens:
            self._claims[_Kind(state.reader.reading.layers, 0)].append(_Claim(state, [row], place))

    def for_batch(self, depth: int) -> Taps:
        reads = []
        for kind, claims in self._claims.items():
            rows = np.array([row for claim in claims for row in claim.rows], np.int64)
            reads += [Read(layer, rows) for layer in kind.layers]
        return Taps(self._edits, reads, depth)

    def download(self, states: Tensor, runner: ModelRunner) -> None:
        """Queue the copy of the step's reads to the host, through the head for the lens."""
        sizes = [
            len(kind.layers) * sum(len(claim.rows) for claim in claims)
            for kind, claims in self._claims.items()
        ]
        for kind, own in zip(self._claims, states.split(sizes), strict=True):
            columns = _likeliest(own, kind.lens, runner) if kind.lens else [own]
            self._downloads.append([download(column) for column in columns])

    def collect(self) -> list[RequestState]:
        """Give the states to their requests, and return those with any that is not finite."""
        broken = []
        for (kind, claims), downloads in zip(self._claims.items(), self._downloads, strict=True):
            columns = [own.unflatten(0, (len(kind.layers), -1)).numpy() for own in downloads]
            end = 0
            for state, rows, place in claims:
                assert state.reader
                start, end = end, end + len(rows)
                *token_ids, values = (column[:, start:end] for column in columns)
                if not np.isfinite(values).all():
                    broken.append(state)
                elif kind.lens:
                    state.reader.add_lens(LensTokens(token_ids[0], values))
                elif place is None:
                    state.reader.add_prompt(values)
                else:
                    self.new_states[place] = values
        return broken


def _likeliest(states: Tensor, count: int, runner: ModelRunner) -> list[Tensor]:
    """Return the ids and log-probabilities of each state's `count` likeliest next tokens."""
    slices = map(runner.logits, states.split(prompt_logit_rows(states)))
    tops = [torch.log_softmax(logits, 1, out=logits).topk(count) for logits in slices]
    return [torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])]
