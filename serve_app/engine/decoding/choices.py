"""Decoding in which each branch goes its own way: greedy, sampled, `n` and `best_of`."""

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.picks import NO_TOKEN, DeadEndError, Growth, Pick
from serve_app.engine.decoding.text import TextReader
from serve_app.protocol.messages import Delivered, Event, TokenScore


class Choice:
    """One output, and the part of it that has not been sent."""

    def __init__(self, reader: TextReader, index: int) -> None:
        self.reader = reader
        self.index = index
        self.state = reader.start()
        self.logprob = 0.0
        self._logits: list[NDArray[np.float32]] = []
        self.unsent = Event(request_id=reader.request.id, index=index)

    def append(self, score: TokenScore, logits: NDArray[np.float32] | None = None) -> None:
        self.state, text = self.reader.read(self.state, score.token)
        self.logprob += score.logprob
        self.unsent.token_ids.append(score.token)
        self.unsent.text += text
        self.unsent.finish_reason = self.state.finish_reason
        if self.reader.request.options.logprobs is not None:
            self.unsent.scores.append(score)
        if logits is not None:
            self._logits.append(logits)

    def take_event(self) -> Event:
        event, self.unsent = self.unsent, Event(request_id=self.unsent.request_id, index=self.index)
        if event.finish_reason and self._logits:
            event.logits = np.stack(self._logits)
        return event


class IndependentChoices:
    def __init__(self, reader: TextReader) -> None:
        self._request = request = reader.request
        self._choices: list[Choice] = []
        self.outputs: list[list[int]] = []
        """What each running choice had generated before this engine got the request."""
        # Delivered is kept by rank, not by branch, when the best are chosen at the end.
        progress = {} if request.options.ranked else request.progress
        for index in range(request.options.branches):
            tokens, finished, logprob = progress.get(index, Delivered((), False))
            if not finished:
                choice = Choice(reader, index)
                choice.logprob = logprob
                for token in tokens:
                    choice.state, _ = reader.read(choice.state, token)
                self._choices.append(choice)
                self.outputs.append(list(tokens))
        self._running = list(self._choices)

    def branches(self) -> list[int]:
        """For each running sequence, the branch that seeds its draws."""
        return [choice.index for choice in self._running]

    def logprob(self, branch: int) -> float:
        return next(choice.logprob for choice in self._choices if choice.index == branch)

    def advance(self, picks: list[list[Pick]], drafts: list[list[int]]) -> list[Growth]:
        """Given each sequence's picks: one, and one more for every token of its draft."""
        growths, running = [], []
        for place, choice in enumerate(self._running):
            tokens, unsent, draft = [], choice.unsent, drafts[place]
            for pick in picks[place]:
                if pick.score.token == NO_TOKEN:
                    raise DeadEndError
                choice.append(pick.score, pick.logits)
                tokens.append(pick.score.token)
                if unsent.finish_reason or tokens != draft[: len(tokens)]:
                    break
            if not tokens:
                unsent.finish_reason = "length"
            growths.append(Growth(place, tokens, unsent.finish_reason is not None))
            if not unsent.finish_reason:
                running.append(choice)
        self._running = running
        return growths

    def events(self) -> list[Event]:
        options = self._request.options
        if self._request.stream:
            return [
                choice.take_event()
                for choice in self._choices
                if choice.unsent.finish_reason
                or len(choice.unsent.token_ids) >= options.stream_interval
            ]
        if self._running:
            return []
        if not options.ranked:
            return [choice.take_event() for choice in self._choices]
        best = sorted(self._choices, key=lambda c: -c.logprob / max(c.state.tokens, 1))
        return ranked_events(best[: options.n], self._request.progress)


def ranked_events(best: list[Choice], progress: dict[int, Delivered]) -> list[Event]:
    """Number the choices by rank, leaving out any that the caller has already."""
    events = [choice.take_event() for choice in best]
    for rank, event in enumerate(events):
        event.index = rank
    return [event for event in events if event.index not in progress]
