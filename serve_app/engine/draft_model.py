"""Runs a small draft model a few tokens ahead of some sequences, for speculative decoding.

The draft model samples with the same Gumbel noise that the main model will use, so the two often
pick the same token. Only the main model's pick is kept, so no text depends on the draft.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch

from serve_app.engine.decoding.draft_length import Stopping
from serve_app.engine.sampling import choosing
from serve_app.engine.sampling.params import SAMPLING_PARAMS
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.batch import Batch, Carried, HostBatch
from serve_app.model.config import BLOCK_SIZE, blocks_for
from serve_app.model.draft import DRAFT_SEQUENCES, DraftWeights, draft_runner
from serve_app.model.noise import noise_keys
from serve_app.model.precision import torch_dtype
from serve_app.model.transfer import download
from serve_app.protocol.model_info import ModelInfo
from serve_app.settings.engine import Device

_OVERHEAD: dict[Device, float] = {"cpu": 0.15, "cuda": 0.1}
"""A draft token's cost beyond reading the draft's weights, as a share of the main model's step.

On a CPU, most of that is the extra row that verifies the token. An overestimate loses less speed
than an underestimate.
"""
_KEPT_SHARE = 0.75
"""The share of the draft model's context that is kept when a sequence outgrows it."""
_NOTHING = np.zeros(0, np.int64)


@dataclass
class _Slot:
    """One sequence's part of the draft model's KV cache."""

    blocks: np.ndarray
    sequence: Sequence | None = None
    origin: int = 0
    """The position in the sequence that is position 0 for the draft model."""
    tokens: list[int] = field(default_factory=list)
    """The tokens from `origin` on whose KV is cached. The last few may be rejected guesses."""

    def uncomputed(self, sequence: Sequence, room: int) -> list[int]:
        """Return the sequence's tokens whose KV the draft model has yet to compute.

        Rejected guesses are first dropped from the slot. If the sequence no longer fits in `room`
        tokens, the slot is emptied, and only the sequence's most recent tokens are returned.
        """
        length = len(sequence.tokens)
        if self.sequence is not sequence or length - self.origin > room:
            self.sequence = sequence
            self.origin = length - max(int(room * _KEPT_SHARE), 1) if length > room else 0
            self.tokens = []
        # The newest token is computed again in any case, for its logits.
        pairs = zip(self.tokens, sequence.tokens[self.origin : -1], strict=False)
        del self.tokens[sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
        return sequence.tokens[self.origin + len(self.tokens) :]


class DraftModel:
    """A small model with a KV cache of its own, which guesses the main model's next tokens."""

    def __init__(self, weights: DraftWeights, info: ModelInfo) -> None:
        """Load and warm up the draft model.

        Call this before loading the main model, whose KV cache takes all the free memory.
        """
        self.name = weights.name
        self.runner = draft_runner(weights, info.settings)
        self.most_sequences = DRAFT_SEQUENCES[info.device]
        self.stops_early = info.device == "cpu"
        """Whether a draft may end after any token. A GPU would idle while the host decided."""
        value_bytes = torch_dtype(info.dtype).itemsize
        model_bytes = info.config.weight_bytes(value_bytes, info.settings.quantize)
        self.cost = _OVERHEAD[info.device] + weights.bytes_read * info.settings.ranks / model_bytes
        """The time to make and verify one draft token, as a share of the main model's step."""
        self._config = weights.config
        blocks = 1 + np.arange(self.most_sequences * blocks_for(self._config.context))
        self._slots = [_Slot(own) for own in blocks.reshape(self.most_sequences, -1)]
        warm_up = self.runner.logits(self.runner.run(self._batch(self._slots[:1], [[0]])))
        self._choose = choosing.fastest_choice(self.runner.sample_tokens, warm_up)

    def guess(
        self, sequences: list[Sequence], count: int, stopping: list[Stopping] | None = None
    ) -> list[list[int]]:
        """Return up to `count` draft tokens for each sequence.

        The sequences' own tokens must all be on the host. `stopping` has a rule for each sequence,
        which may end its draft sooner.
        """
        count = min(count, self._config.context - 1)
        slots = self._slots_for(sequences)
        params = np.array([one.state.sampling_params for one in sequences], SAMPLING_PARAMS)
        room = self._config.context - count
        new = [slot.uncomputed(one, room) for slot, one in zip(slots, sequences, strict=True)]
        picked: list[torch.Tensor] = []
        lengths = [count] * len(slots)
        while len(picked) < max(lengths):
            # Each pass after the first takes its input from the device, with no wait.
            carried = Carried(picked[-1][:, 0]) if picked else None
            logits = self.runner.logits(self.runner.run(self._batch(slots, new), carried))
            keys = noise_keys(_draws(sequences, len(picked))) if params["random"].any() else None
            probabilities = logits.softmax(1) if stopping else logits  # Choosing alters logits.
            picked.append(self._choose(logits, params, keys))
            for row, rule in enumerate(stopping or ()):
                if not rule.goes_on(float(probabilities[row, int(picked[-1][row])])):
                    lengths[row] = min(lengths[row], len(picked))
            new = [[0]] * len(slots)
        on_host = download(torch.cat(picked, dim=1))
        self.runner.fence()()
        guesses: list[list[int]] = on_host.tolist()
        for slot, guess in zip(slots, guesses, strict=True):
            slot.tokens[len(slot.tokens) - len(guess) + 1 :] = guess[:-1]
        return [guess[:length] for guess, length in zip(guesses, lengths, strict=True)]

    def _slots_for(self, sequences: list[Sequence]) -> list[_Slot]:
        """Return each sequence's slot in the draft model's KV cache.

        A sequence that has none gets a free slot, or else evicts a sequence that is not in
        `sequences`.
        """
        held = {slot.sequence: slot for slot in self._slots if slot.sequence in sequences}
        others = [slot for slot in self._slots if slot.sequence not in held]
        # Free slots are taken first, and those of sequences that are still running last.
        others.sort(key=lambda slot: slot.sequence is None or slot.sequence.finished)
        return [held.get(sequence) or others.pop() for sequence in sequences]

    def _batch(self, slots: list[_Slot], new: list[list[int]]) -> HostBatch:
        """Append the `new` tokens to each slot, and return the batch that computes them."""
        counts = np.array([len(own) for own in new])
        for slot, own in zip(slots, new, strict=True):
            slot.tokens += own
        lengths = np.array([len(slot.tokens) for slot in slots])
        starts = np.concatenate([[0], counts.cumsum()])
        sequences = np.arange(len(slots))
        owners = sequences.repeat(counts)
        positions = np.arange(starts[-1]) + (lengths - starts[1:])[owners]
        tables = np.stack([slot.blocks for slot in slots])
        tokens = np.concatenate(new)
        tokens[tokens >= self._config.vocab_size] = self._config.eos_token_id
        zeros = np.zeros_like(lengths)
        return Batch(
            tokens=tokens,
            positions=positions,
            slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            starts=starts,
            lengths=lengths,
            bidirectional=zeros,
            windows=zeros,
            groups=sequences,
            prefixes=zeros,
            block_tables=tables,
            output_rows=starts[1:] - 1,
            override_rows=_NOTHING,
            overrides=np.zeros((0, 0), np.float32),
            adapters=_NOTHING,
            copies=_NOTHING.reshape(0, 2),
            beams=_NOTHING,
            beam_parents=_NOTHING,
        )


def _draws(sequences: list[Sequence], ahead: int) -> Iterable[tuple[int, int, int]]:
    """Return each sequence's (seed, choice index, position), which determines its sampling noise.

    The position is `ahead` tokens after the sequence's next token.
    """
    return (one.draw(len(one.tokens) - one.state.prompt_end + ahead) for one in sequences)
