"""Turns tokens into text as they come, holding back half characters and possible stop strings."""

from dataclasses import dataclass, field

from serve_app.protocol.messages import FinishReason, Request
from serve_app.protocol.spelling import Spelling
from serve_app.protocol.tokenizer import Tokenizer


@dataclass(slots=True)
class TextState:
    """Where one output stands. It is never changed, so beams can share and branch it."""

    tokens: int = 0
    spelling: Spelling = field(default_factory=Spelling)
    held: str = ""
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class TextReader:
    request: Request
    tokenizer: Tokenizer
    eos_token_id: int

    def start(self) -> TextState:
        return TextState(spelling=Spelling.after(self.request.prompt, self.tokenizer))

    def read(self, state: TextState, token: int) -> tuple[TextState, str]:
        """The state after one more token, and the text that is now certain."""
        options, count = self.request.options, state.tokens + 1
        if token == self.eos_token_id and not options.ignore_eos:
            return TextState(count, finish_reason="stop"), state.held
        new, spelling = state.spelling.read(self.tokenizer.token_bytes(token))
        if not options.stop and count < options.max_tokens:
            return TextState(count, spelling), new
        text = state.held + new
        if count > options.min_tokens:
            found = (text.find(s, max(len(state.held) - len(s) + 1, 0)) for s in options.stop)
            if matches := [start for start in found if start >= 0]:
                return TextState(count, finish_reason="stop"), text[: min(matches)]
        if count >= options.max_tokens:
            return TextState(count, finish_reason="length"), text
        certain = _start_of_possible_stop(text, options.stop)
        return TextState(count, spelling, text[certain:]), text[:certain]


def _start_of_possible_stop(text: str, stops: tuple[str, ...]) -> int:
    for start in range(len(text) if stops else 0):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)
