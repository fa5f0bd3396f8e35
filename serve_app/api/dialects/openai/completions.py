"""OpenAI's POST /v1/completions."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, cast

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import ListOf, documented_body, expected, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.choices import ChoiceJson, ChoiceWriter, echoed_text
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.errors import naming_item
from serve_app.api.limits import check_count, within_limits
from serve_app.api.replies import DOCUMENTED_STREAM, DONE, EventStream, Json, encode, sse
from serve_app.errors import RequestError
from serve_app.protocol.intake import Intake, Prompt
from serve_app.protocol.messages import Event, Request

router = fastapi.APIRouter(tags=["openai"])


class CompletionBody(ModelBody):
    prompt: Annotated[
        str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
        expected("a string, or a list of strings, of token ids or of lists of token ids"),
    ] = Field("", description="Empty starts a new document.", examples=["Once upon a time"])
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the new text.")
    stream: bool = Field(False, description="Send the reply in pieces, as server-sent events.")
    stream_options: dict[Literal["include_usage"], bool | None] = Field(
        {}, description="`include_usage` ends a stream with a chunk that has the usage."
    )
    return_token_ids: bool = Field(False, description="Add the new tokens' ids to each choice.")
    user: str | None = Field(None, description="Has no effect, and is not logged.")

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int)):
            return [cast(Prompt, self.prompt)]
        check_count("prompt", self.prompt)
        return cast(list[Prompt], self.prompt)


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class CompletionJson(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[ChoiceJson]
    usage: NotRequired[Usage | None]


_BODY = with_options(CompletionBody)


@dataclass(frozen=True)
class _Order:
    body: CompletionBody
    intake: Intake
    requests: list[Request]
    echoes: list[str | None]


@router.post(
    "/v1/completions",
    response_model=CompletionJson,
    responses=DOCUMENTED_STREAM | DOCUMENTED_ERRORS,
    openapi_extra=documented_body(_BODY),
)
async def completions(http: fastapi.Request) -> fastapi.Response:
    """Continue one prompt or several. Choice `i * n + j` is prompt i's choice j."""
    call = Call.of(http)
    order = await call.read(_translate)
    if order.body.stream:
        batches = await call.start(order.requests)
        return EventStream(_Reply(call, order).stream(batches))
    events = await call.finish(order.requests)
    return Json(await call.write(partial(_Reply(call, order).whole, events), _size(events)))


def _translate(given: dict[str, Any], intake: Intake) -> _Order:
    # Some clients spell out every OpenAI field; an empty suffix changes nothing.
    if given.pop("suffix", None) not in (None, ""):
        raise RequestError("suffix", "is not supported: GPT-J cannot fill in the middle of a text")
    body = _BODY.of(given)
    body.check_model(intake.card)
    options, prompts = body.options(), body.prompts()
    score_from = 1 if body.echo and options.logprobs is not None else None
    make = intake.maker(options, stream=body.stream, score_from=score_from)

    def checked(number: int, prompt: Prompt) -> Request:
        with naming_item(number, prompts):
            return make(prompt)

    requests = within_limits(checked(*numbered) for numbered in enumerate(prompts))
    echoes = [
        echoed_text(intake.tokenizer, prompt, request) if body.echo else None
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    return _Order(body, intake, requests, echoes)


def _size(events: list[Event]) -> int:
    return sum(1 + len(event.scores) + len(event.prompt_scores or ()) for event in events)


class _Reply:
    def __init__(self, call: Call, order: _Order) -> None:
        self._call = call
        self._writers: dict[tuple[str, int], ChoiceWriter] = {}
        for request, echo in zip(call.requests, order.echoes, strict=True):
            for choice in range(request.options.n):
                self._writers[request.id, choice] = ChoiceWriter(
                    order.intake.tokenizer,
                    request,
                    len(self._writers),
                    echo,
                    order.body.return_token_ids,
                )
        self._frame = CompletionJson(
            id=f"cmpl-{call.id}",
            object="text_completion",
            created=int(time.time()),
            model=order.intake.card.name,
            choices=[],
        )
        if order.body.stream_options.get("include_usage"):
            self._frame["usage"] = None

    def whole(self, events: list[Event]) -> bytes:
        # A choice at a time, because encoding holds the interpreter lock.
        choices = b",".join(encode(self._choice(event)) for event in events)
        frame = encode(self._frame | {"usage": self._usage()})
        return frame.replace(b'"choices":[]', b'"choices":[%b]' % choices, 1)

    async def stream(self, batches: AsyncIterator[list[Event]]) -> AsyncIterator[bytes]:
        async for events in batches:
            yield await self._call.write(partial(self._chunks, events), _size(events))
        if "usage" in self._frame:
            yield sse(self._frame | {"usage": self._usage()})
        yield DONE

    def _chunks(self, events: list[Event]) -> bytes:
        return b"".join(sse(self._frame | {"choices": [self._choice(e)]}) for e in events)

    def _choice(self, event: Event) -> ChoiceJson:
        return self._writers[event.request_id, event.index].write(event)

    def _usage(self) -> Usage:
        call = self._call
        return Usage(
            prompt_tokens=call.prompt_tokens,
            completion_tokens=call.new_tokens,
            total_tokens=call.prompt_tokens + call.new_tokens,
            prompt_tokens_details={"cached_tokens": call.cached_tokens},
        )
