"""Engine events as the choices of an OpenAI completion."""

import codecs
from collections.abc import Sequence
from typing import NotRequired

from typing_extensions import TypedDict

from serve_app.engine.messages import Event, FinishReason, Request, TokenScore
from serve_app.engine.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")
_CONTINUATION_BYTES = range(0x80, 0xC0)


class Logprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Choice(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]
    beam_score: NotRequired[float]


def echoed_text(tokenizer: Tokenizer, prompt: str | Sequence[int], request: Request) -> str:
    """The prompt as it was written, or what is left of it after truncation."""
    if not prompt:
        return ""
    if isinstance(prompt, str) and len(request.prompt) != request.options.truncate_prompt_tokens:
        return prompt
    # A character that the ids leave unfinished belongs to the new text.
    return _Decoder("replace").decode(b"".join(map(tokenizer.token_bytes, request.prompt)))


class ChoiceWriter:
    """Writes one choice, whole or in pieces that add up to the whole."""

    def __init__(
        self, tokenizer: Tokenizer, request: Request, index: int, echo: str | None, with_ids: bool
    ) -> None:
        self._tokenizer, self._request, self._index = tokenizer, request, index
        self._echo, self._with_ids = echo, with_ids
        self._decoder = _Decoder("replace")
        self._offset = 0
        self._begun = self._pending_from_prompt = False

    def write(self, event: Event) -> Choice:
        echo = None if self._begun else self._echo
        choice: Choice = {
            "index": self._index,
            "text": (echo or "") + event.text,
            "logprobs": None,
            "finish_reason": event.finish_reason,
        }
        if self._request.options.logprobs is not None:
            choice["logprobs"] = self._logprobs(event, echo)
        if self._with_ids:
            choice["token_ids"] = event.token_ids
        if event.beam_score is not None:
            choice["beam_score"] = event.beam_score
        self._begun = True
        return choice

    def _logprobs(self, event: Event, echo: str | None) -> Logprobs:
        table = Logprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        prompt = self._request.prompt
        if echo is not None:
            self._add(table, prompt[0], None)
            for score in event.prompt_scores or ():
                self._add(table, score.token, score)
            # A tokenizer may normalise text, and an empty prompt is one token with none.
            table["text_offset"] = [min(offset, len(echo)) for offset in table["text_offset"]]
            self._offset = len(echo)
        if not self._begun:
            self._decoder.reset()
            # The new text starts with the prompt's unfinished character only if it finishes it.
            self._decoder.decode(b"".join(map(self._tokenizer.token_bytes, prompt[-3:])))
            self._pending_from_prompt = True
        for score in event.scores:
            self._add(table, score.token, score)
        return table

    def _add(self, table: Logprobs, token: int, score: TokenScore | None) -> None:
        table["tokens"].append(self._tokenizer.label(token))
        table["token_logprobs"].append(score.logprob if score else None)
        table["top_logprobs"].append(self._alternatives(score) if score else None)
        table["text_offset"].append(self._advance(token))

    def _advance(self, token: int) -> int:
        """The character in which the token starts."""
        data = self._tokenizer.token_bytes(token)
        if data and data[0] not in _CONTINUATION_BYTES:
            abandoned = self._decoder.decode(b"", final=True)
            self._offset += 0 if self._pending_from_prompt else len(abandoned)
            self._pending_from_prompt = False
        start = self._offset
        self._offset += len(self._decoder.decode(data))
        self._pending_from_prompt &= self._offset == start
        return start

    def _alternatives(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and, as OpenAI does, the chosen one."""
        chosen = self._tokenizer.label(score.token)
        top: dict[str, float] = {}
        for token, logprob in score.top:
            label = self._tokenizer.label(token)
            # Pythia's vocabulary spells some runs of spaces twice.
            taken = token != score.token and (label == chosen or label in top)
            top[f"token_id:{token}" if taken else label] = logprob
        top[chosen] = score.logprob
        return top
