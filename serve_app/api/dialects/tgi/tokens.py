"""Formats engine outputs as TGI's tokens and details.

TGI's text is made of whole tokens, so it includes the token that completes a stop string.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from serve_app.api.dialects.tgi.parameters import TgiRequest
from serve_app.protocol.messages import Output, TokenScore
from serve_app.protocol.spelling import Spelling


class Token(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: NotRequired[bool]


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[dict[str, Any]]


class TokenWriter:
    """Formats one choice, either as a whole reply or as a stream event for each token."""

    def __init__(self, tgi_request: TgiRequest, full_text: bool) -> None:
        self._tgi_request = tgi_request
        self._tokenizer = tgi_request.processor.tokenizer
        self._ends = tgi_request.processor.info.end_tokens
        self._spelling = Spelling.before_output(tgi_request.request, self._tokenizer)
        self._pieces = [tgi_request.inputs if full_text else ""]

    def whole(self, output: Output) -> Generated:
        own = self._tgi_request.parameters
        if not own.detailed:
            for token in output.token_ids:
                self._next(token, None)
            return Generated(generated_text="".join(self._pieces))
        tokens = [self._next(score.token, score.logprob) for score in output.scores]
        details = self._ending(output) | {"prefill": self._prefill(output), "tokens": tokens}
        if own.top_n_tokens:
            details["top_tokens"] = list(map(self._top, output.scores))
        return Generated(generated_text="".join(self._pieces), details=details)

    def events(self, output: Output) -> list[dict[str, Any]]:
        own = self._tgi_request.parameters
        written = list[dict[str, Any]]()
        for score in output.scores:
            piece = {"index": len(self._pieces), "token": self._next(score.token, score.logprob)}
            top = {"top_tokens": self._top(score)} if own.top_n_tokens else {}
            written.append(piece | top | {"generated_text": None, "details": None})
        if output.finish_reason:
            written[-1]["generated_text"] = "".join(self._pieces)
            if own.details:
                length = len(self._tgi_request.request.prompt)
                written[-1]["details"] = self._ending(output) | {"input_length": length}
        return written

    def _next(self, token: int, logprob: float | None) -> Token:
        """Append a generated token to the text, and return its description."""
        described = self._describe(token, logprob)
        if not described["special"]:
            data = self._tokenizer.token_bytes(token)
            described["text"], self._spelling = self._spelling.read(data)
        self._pieces.append("" if described["special"] else described["text"])
        return described

    def _describe(self, token: int, logprob: float | None) -> Token:
        special = token in self._tokenizer.special or token in self._ends
        return Token(
            id=token, text=self._tokenizer.decode([token]), logprob=logprob, special=special
        )

    def _top(self, score: TokenScore) -> list[Token]:
        return [self._describe(*alternative) for alternative in score.top]

    def _prefill(self, output: Output) -> list[Token]:
        if output.prompt_scores is None:
            return []
        logprobs = [None, *(score.logprob for score in output.prompt_scores)]
        return [
            Token(id=token, text=self._tokenizer.decode([token]), logprob=logprob)
            for token, logprob in zip(self._tgi_request.request.prompt, logprobs, strict=True)
        ]

    def _ending(self, output: Output) -> dict[str, Any]:
        options = self._tgi_request.request.options
        reason = "length"
        if output.finish_reason == "stop":
            reason = "eos_token" if output.token_ids[-1] in self._ends else "stop_sequence"
        seed = None if options.greedy else options.seed
        return {"finish_reason": reason, "generated_tokens": len(self._pieces) - 1, "seed": seed}
