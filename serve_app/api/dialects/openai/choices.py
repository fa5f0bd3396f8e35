"""Engine events as the choices of an OpenAI completion."""

from collections.abc import Sequence
from typing import NotRequired

from typing_extensions import TypedDict

from serve_app.api.dialects.openai.generating import GeneratingBody
from serve_app.api.dialects.openai.prompt_logprobs import PromptLogprobs, prompt_logprobs
from serve_app.protocol.messages import FinishReason, Output, Request, TokenScore
from serve_app.protocol.spelling import Spelling
from serve_app.protocol.tokenizer import Tokenizer


class Logprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class ChoiceJson(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    token_ids: NotRequired[list[int]]
    beam_score: NotRequired[float]


def echoed_text(tokenizer: Tokenizer, prompt: str | Sequence[int], request: Request) -> str:
    """The prompt as it was written, or what is left of it after truncation."""
    if not prompt:
        return ""
    if isinstance(prompt, str) and len(request.prompt) != request.options.truncate_prompt_tokens:
        return prompt
    # A character that the ids leave unfinished belongs to the new text.
    return Spelling().read(tokenizer.spell(request.prompt))[0]


class ChoiceWriter:
    """Writes one choice, whole or in pieces that add up to the whole."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        index: int,
        echo: str | None,
        body: GeneratingBody,
    ) -> None:
        self._tokenizer, self._request, self._index = tokenizer, request, index
        self._echo, self._with_ids = echo, body.return_token_ids
        self._top, self._prompt_top = body.alternatives, body.prompt_logprobs
        self._spelling = Spelling()
        self._offset = 0
        self._repeated = ""
        self._begun = self._skips_special = False

    def write(self, output: Output) -> ChoiceJson:
        echo = None if self._begun else self._echo
        choice: ChoiceJson = {
            "index": self._index,
            "text": (echo or self._repeated) + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if self._top is not None:
            choice["logprobs"] = self._logprobs(output, echo)
        if self._prompt_top is not None and output.prompt_scores is not None:
            scores = output.prompt_scores
            choice["prompt_logprobs"] = prompt_logprobs(self._tokenizer, scores, self._prompt_top)
        if self._with_ids:
            choice["token_ids"] = output.token_ids
        if output.beam_score is not None:
            choice["beam_score"] = output.beam_score
        self._begun, self._repeated = True, ""
        return choice

    def pass_over(self, sent: Output, repeat_text: bool) -> None:
        """As if its tokens had been written, so that later offsets count them."""
        if repeat_text:
            self._repeated = (self._echo or "") + sent.text
        self._spelling = Spelling.before_output(self._request, self._tokenizer)
        self._skips_special = self._request.options.skip_special_tokens
        self._offset, self._begun = len(self._echo or ""), True
        for token in sent.token_ids:
            self._advance(token)

    def _logprobs(self, output: Output, echo: str | None) -> Logprobs:
        table = Logprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        prompt = self._request.prompt
        if echo is not None:
            self._add(table, prompt[0], None)
            for score in output.prompt_scores or ():
                self._add(table, score.token, score)
            # A tokenizer may normalise text, and an empty prompt is one token with none.
            table["text_offset"] = [min(offset, len(echo)) for offset in table["text_offset"]]
            self._offset = len(echo)
        if not self._begun:
            self._spelling = Spelling.before_output(self._request, self._tokenizer)
            self._skips_special = self._request.options.skip_special_tokens
        for score in output.scores:
            self._add(table, score.token, score)
        return table

    def _add(self, table: Logprobs, token: int, score: TokenScore | None) -> None:
        table["tokens"].append(self._tokenizer.label(token))
        table["token_logprobs"].append(score.logprob if score else None)
        table["top_logprobs"].append(self._alternatives(score) if score else None)
        table["text_offset"].append(self._advance(token))

    def _advance(self, token: int) -> int:
        """The character in which the token starts."""
        data = self._tokenizer.shown_bytes(token, self._skips_special)
        start = self._offset + self._spelling.abandoned_by(data)
        text, self._spelling = self._spelling.read(data)
        self._offset += len(text)
        return start

    def _alternatives(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and, as OpenAI does, the chosen one."""
        chosen = self._tokenizer.label(score.token)
        top: dict[str, float] = {}
        for token, logprob in score.top[: self._top]:
            label = self._tokenizer.label(token)
            # Pythia's vocabulary spells some runs of spaces twice.
            taken = token != score.token and (label == chosen or label in top)
            top[f"token_id:{token}" if taken else label] = logprob
        top[chosen] = score.logprob
        return top
