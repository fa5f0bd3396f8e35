"""Samples tokens from logits on the model's device, without waiting for the device.

Each result is copied to the host asynchronously (a "download"), and is read only after
`Step.collect` has synchronised with the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.samples import NO_TOKEN, Samples
from serve_app.engine.sampling import choosing
from serve_app.engine.sampling.beams import BeamStep, BestTokens
from serve_app.engine.sampling.chains import apply_chains
from serve_app.engine.sampling.masks import apply_masks
from serve_app.engine.sampling.params import Params
from serve_app.engine.sampling.penalties import penalise
from serve_app.engine.sampling.rows import LogitRow, LogitRows, set_rows, some_rows
from serve_app.engine.sampling.top import top_of
from serve_app.model.noise import noise_keys
from serve_app.model.runner import LOGIT_ROWS, ModelRunner
from serve_app.model.transfer import download, upload
from serve_app.protocol.messages import TokenScore


class PendingScores:
    """Log-probabilities on their way to the host: each row's given token, and its top tokens."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        self._alternatives = alternatives
        top = top_of(logprobs, max(alternatives))
        self._columns = [download(own) for own in (tokens, logprobs.gather(1, tokens), *top)]

    def read(self) -> list[TokenScore]:
        rows = zip(*(own.tolist() for own in self._columns), self._alternatives, strict=True)
        return [
            TokenScore(token, logprob, tuple(zip(top_tokens, top_logprobs[:count], strict=False)))
            for (token,), (logprob,), top_logprobs, top_tokens, count in rows
        ]


class PendingLogits:
    """Rows of logits on their way to the host, for the requests that return logits."""

    def __init__(self, logits: Tensor, wanted: NDArray[np.bool_]) -> None:
        self._rows = np.flatnonzero(wanted)
        # Download a copy, since sampling changes the logits in place.
        self._logits = download(logits.index_select(0, upload(self._rows, logits.device)))

    def read(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield each row's index and logits, copied so that no request holds pinned memory."""
        return zip(self._rows.tolist(), map(np.array, self._logits.numpy()), strict=True)


@dataclass
class _Slice:
    """The pending sampling results of at most LOGIT_ROWS rows."""

    host_sums: Tensor
    """The sum of each row's logits, which is not finite if any logit is not."""
    scored: NDArray[np.bool_]
    tokens: Tensor | None = None
    host_tokens: Tensor | None = None
    """The download of `tokens`. Both may be None if every row belongs to a beam."""
    scores: PendingScores | None = None
    logits: PendingLogits | None = None
    best_tokens: BestTokens | None = None


class PendingSamples:
    """A step's sampling results while they are still on the device.

    The next step takes its input from the tensors `tokens` and `parent_offsets`.
    """

    def __init__(self, slices: list[_Slice], rows: LogitRows) -> None:
        self._slices = slices
        self.parent_offsets: Tensor | None = None
        self._beam_steps: list[BeamStep] = []
        best = [own.best_tokens for own in slices if own.best_tokens]
        if not best:
            self.tokens = _joined([own.tokens for own in slices if own.tokens is not None])
            return
        widths = rows.params["beams"]
        joined = BestTokens(*map(_joined, zip(*best, strict=True)))
        if (widths == widths[0]).all():
            step = self._choose_beams(joined, rows, widths > 0)
            self.tokens = step.tokens
            self.parent_offsets = step.parent_offsets
            return
        blank = joined.tokens.new_zeros
        self.tokens = torch.cat(
            [blank(len(own.scored)) if own.tokens is None else own.tokens for own in slices]
        )
        self.parent_offsets = blank(len(rows))
        for width in set(widths.tolist()) - {0}:
            chosen = widths == width
            own = BestTokens(*(some_rows(column, chosen[widths > 0]) for column in joined))
            step = self._choose_beams(own, rows, chosen)
            set_rows(self.tokens, chosen, step.tokens)
            set_rows(self.parent_offsets, chosen, step.parent_offsets)

    def read(self) -> Samples:
        """Return the samples on the host. Call this only after waiting for the device."""
        samples = Samples()
        for own in self._slices:
            start = len(samples.tokens)
            tokens = own.host_tokens
            samples.tokens += [NO_TOKEN] * len(own.scored) if tokens is None else tokens.tolist()
            (not_finite,) = (~np.isfinite(own.host_sums.numpy())).nonzero()
            samples.not_finite += (start + not_finite).tolist()
            if own.scores:
                places = (start + np.flatnonzero(own.scored)).tolist()
                samples.scores.update(zip(places, own.scores.read(), strict=True))
            if own.logits:
                samples.logits.update((start + row, kept) for row, kept in own.logits.read())
        for step in self._beam_steps:
            samples.beams += step.read()
        return samples

    def _choose_beams(
        self, best: BestTokens, rows: LogitRows, chosen: NDArray[np.bool_]
    ) -> BeamStep:
        """Launch the choice of the next beams for the `chosen` rows.

        Those rows must be all the beams of searches that have the same `num_beams`.
        """
        (places,) = chosen.nonzero()
        firsts = places[:: rows.params["beams"][places[0]]].tolist()
        searches = [rows.sequences[place].state.beam_search for place in firsts]
        self._beam_steps.append(step := BeamStep([one for one in searches if one], firsts, best))
        return step


class Sampler:
    """Chooses a step's next tokens and computes the log-probabilities that were asked for."""

    def __init__(
        self, runner: ModelRunner, padding_rows: list[int], end_tokens: tuple[int, ...]
    ) -> None:
        self._runner = runner
        self._end_tokens = end_tokens
        # Some fine-tunes end their text with a row that the tokenizer has no text for.
        never_sampled = sorted(set(padding_rows) - set(end_tokens))
        self._padding_rows = torch.tensor(never_sampled, dtype=torch.int64)
        self._choose: choosing.Choose = choosing.choose_plainly
        self._unchecked = runner.sample_tokens
        self.in_kernel = False

    def sample(self, hidden: Tensor, rows: LogitRows) -> PendingSamples:
        """Queue the sampling of `rows`, whose hidden states are the first rows of `hidden`."""
        candidates = 2 * int(rows.params["beams"].max())
        slices = []
        for start in range(0, len(rows), LOGIT_ROWS):
            end = min(start + LOGIT_ROWS, len(rows))
            logits = self._runner.logits(hidden[start:end])
            slices.append(self._sample_slice(logits, rows.sliced(start, end), candidates))
            del logits  # Free this slice's logits before the next slice's are computed.
        return PendingSamples(slices, rows)

    def _sample_slice(self, logits: Tensor, rows: LogitRows, candidates: int) -> _Slice:
        if self._padding_rows.device != logits.device or self._unchecked:
            self._initialise(logits)
        params = rows.params
        beams = params["beams"] > 0
        scored = params["scored"]
        wanted = params["keeps_logits"]
        has_beams = beams.any()
        has_scores = scored.any()
        result = _Slice(download(logits.sum(1)), scored)
        if wanted.any():
            result.logits = PendingLogits(logits, wanted)
        logprobs = logits.log_softmax(1) if has_beams or has_scores else None
        if logprobs is not None and has_beams:
            # As in transformers, a beam's penalties apply to its log-probabilities.
            penalised = some_rows(logprobs, beams)
            logits = set_rows(logits, beams, penalised.clone() if has_scores else penalised)
        open_rows = self._process(logits, logprobs if has_scores else None, rows)

        if logprobs is not None and has_beams:
            values, best = top_of(some_rows(logits, beams), min(candidates, logits.shape[1]))
            own = some_rows(logprobs, beams).gather(1, best) if has_scores else values
            result.best_tokens = BestTokens(best, values, own)
            if beams.all() and not has_scores:
                return result
        tokens = self._choose(logits, params, _noise_keys(rows, params))
        if logprobs is not None and has_scores:
            counts = params["alternatives"][scored].tolist()
            chosen = some_rows(tokens, scored)
            result.scores = PendingScores(some_rows(logprobs, scored), chosen, counts)
        result.tokens = tokens = tokens[:, 0]
        reported = tokens if open_rows is None else tokens.where(open_rows, NO_TOKEN)
        result.host_tokens = download(reported)
        return result

    def _process(self, logits: Tensor, logprobs: Tensor | None, rows: LogitRows) -> Tensor | None:
        """Apply the logit processors in place: penalties, bans, token masks and KoboldAI's stages.

        Returns a boolean for each row, which is false if every token has been ruled out. Only a
        token mask or `no_repeat_ngram_size` is checked for that: with neither, the result is None.
        """
        processed = rows.processed()
        self._mask_padding(logits, processed)
        penalise(logits, processed, self._end_tokens)
        masked = apply_masks(logits, processed)
        apply_chains(logits, logprobs, processed)
        if masked or any(row.state.options.no_repeat_ngram_size for row in processed):
            return logits.amax(1) > -torch.inf
        return None

    def _mask_padding(self, logits: Tensor, rows: list[LogitRow]) -> None:
        """Set the logits of the vocabulary's padding ids, which have no text, to -inf.

        An id stays allowed in the rows of a request that has it as a stop token.
        """
        if not len(self._padding_rows):
            return
        width = logits.shape[1]
        flat = logits.view(-1)
        stops = [row.place * width + token for row in rows for token in row.state.padding_stops]
        if not stops:
            logits.index_fill_(1, self._padding_rows, -torch.inf)
            return
        places = upload(stops, logits.device)
        kept = flat.index_select(0, places)
        logits.index_fill_(1, self._padding_rows, -torch.inf)
        flat.index_copy_(0, places, kept)

    def _initialise(self, logits: Tensor) -> None:
        """On the first logits, move the padding ids to their device, and check the sampling kernel.

        If the kernel fails its check, sampling stays in plain torch.
        """
        self._padding_rows = self._padding_rows.to(logits.device)
        if self._unchecked:
            self._choose = choosing.fastest_choice(self._unchecked, logits)
            self.in_kernel = self._choose is not choosing.choose_plainly
        self._unchecked = None


def _noise_keys(rows: LogitRows, params: Params) -> Tensor | None:
    if not params["random"].any():
        return None
    return noise_keys(
        sequence.draw(generated)
        for sequence, generated in zip(rows.sequences, rows.generated.tolist(), strict=True)
    )


def _joined(slices: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return slices[0] if len(slices) == 1 else torch.cat(slices)
