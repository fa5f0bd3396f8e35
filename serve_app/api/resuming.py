"""The `resume` field, which continues a broken stream from the tokens that its client has."""

from typing import Annotated, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from serve_app.api.bodies import ListOf, expected
from serve_app.engine.decoding.detokenizer import Detokenizer
from serve_app.errors import RequestError
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.model_info import ModelInfo


@with_config(ConfigDict(extra="forbid", strict=True))
class _Resume(TypedDict):
    system_fingerprint: str
    token_ids: ListOf[ListOf[int]]
    repeat_text: NotRequired[bool]
    """If true, each choice begins with the text of its `token_ids`, as if none had been sent."""


Resume = Annotated[
    _Resume | None,
    expected("the stream's system_fingerprint, and token_ids with a list for each choice"),
]


def fingerprint(info: ModelInfo, request: Request) -> str:
    """Return the `system_fingerprint`, which identifies the model and the adapter's version."""
    return f"fp_{info.fingerprint}{request.adapter.version[:8] if request.adapter else ''}"


def received(resume: _Resume, requests: list[Request], processor: InputProcessor) -> list[Output]:
    """Return an `Output` of the text that the client already has, for each choice it has begun.

    The text is rebuilt from the token ids in `resume`. Raise RequestError if the model has changed
    since the stream began, or if the ids do not fit the requests.
    """
    first = requests[0]
    choices = resume["token_ids"]
    if not first.stream:
        raise RequestError("resume", "is only for streams")
    if resume["system_fingerprint"] != fingerprint(processor.info, first):
        problem = "the model has changed since this stream began; send the request without resume"
        raise RequestError("resume", problem)
    n = first.options.n
    if len(choices) != n * len(requests):
        problem = f"needs {n * len(requests)} lists of token_ids, one for each choice"
        raise RequestError("resume", problem)
    return [
        _replayed(requests[place // n], place % n, tokens, processor)
        for place, tokens in enumerate(choices)
        if tokens
    ]


def _replayed(request: Request, index: int, tokens: list[int], processor: InputProcessor) -> Output:
    """Detokenise one choice's tokens as the engine did, to recover its text and finish reason."""
    detokenizer = Detokenizer(request, processor.tokenizer, processor.info.end_tokens)
    state = detokenizer.start()
    size = processor.info.config.vocab_size
    text = ""
    for token in tokens:
        if state.finish_reason or not request.options.max_tokens:
            raise RequestError("resume", "has tokens beyond the end of a choice")
        if not 0 <= token < size:
            raise RequestError("resume", f"token ids must be from 0 to {size - 1}")
        state, piece = detokenizer.read(state, token)
        text += piece
    return Output(
        request_id=request.id,
        index=index,
        token_ids=tokens,
        text=text,
        finish_reason=state.finish_reason,
    )
