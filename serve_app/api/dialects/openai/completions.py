"""OpenAI's POST /v1/completions."""

from typing import Annotated, Any, Literal, NotRequired, cast

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import ListOf, documented_body, expected, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.choices import ChoiceJson, ChoiceWriter, echoed_text
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import GeneratingBody, ReplyWriter, Usage
from serve_app.api.dialects.openai.resuming import received
from serve_app.api.errors import naming_item
from serve_app.api.limits import check_count, within_limits
from serve_app.api.replies import DOCUMENTED_STREAM
from serve_app.errors import RequestError
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.messages import Output, Request

router = fastapi.APIRouter(tags=["openai"])


class CompletionBody(GeneratingBody):
    prompt: Annotated[
        str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
        expected("a string, or a list of strings, of token ids or of lists of token ids"),
    ] = Field("", description="Empty starts a new document.", examples=["Once upon a time"])
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the new text.")

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int)):
            return [cast(Prompt, self.prompt)]
        check_count("prompt", self.prompt)
        return cast(list[Prompt], self.prompt)


class CompletionJson(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChoiceJson]
    usage: NotRequired[Usage | None]


_BODY = with_options(CompletionBody, skip=["logprobs"])


@router.post(
    "/v1/completions",
    response_model=CompletionJson,
    responses=DOCUMENTED_STREAM | DOCUMENTED_ERRORS,
    openapi_extra=documented_body(_BODY),
)
async def completions(http: fastapi.Request) -> fastapi.Response:
    """Continue one prompt or several. Choice `i * n + j` is prompt i's choice j."""
    return await (await Call.of(http).read(_translate)).response()


def _translate(call: Call, given: dict[str, Any], processor: InputProcessor) -> ReplyWriter:
    # Some clients spell out every OpenAI field; an empty suffix changes nothing.
    if given.pop("suffix", None) not in (None, ""):
        raise RequestError("suffix", "is not supported: GPT-J cannot fill in the middle of a text")
    body = _BODY.read(call, given)
    options, prompts = body.options(), body.prompts()
    scores_prompt = body.prompt_logprobs is not None or (body.echo and options.logprobs is not None)
    score_from = 1 if scores_prompt else None
    make = processor.maker(
        options, stream=body.stream, score_from=score_from, cut=call.service.settings.lenient
    )

    def checked(number: int, prompt: Prompt) -> Request:
        with naming_item(number, prompts):
            return make(prompt)

    requests = within_limits(checked(*numbered) for numbered in enumerate(prompts))
    echoes = [
        echoed_text(processor.tokenizer, prompt, request) if body.echo else None
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    writers = [
        ChoiceWriter(processor.tokenizer, request, number * options.n + choice, echo, body)
        for number, (request, echo) in enumerate(zip(requests, echoes, strict=True))
        for choice in range(options.n)
    ]
    if body.resume:
        sent, repeat_text = (
            received(body.resume, requests, processor),
            body.resume.get("repeat_text"),
        )
        requests, writers = _remaining(requests, writers, sent, bool(repeat_text))
    return _Completion(call, body, requests, writers)


def _remaining(
    requests: list[Request], writers: list[ChoiceWriter], sent: list[Output], repeat_text: bool
) -> tuple[list[Request], list[ChoiceWriter]]:
    left, their_writers, n = [], [], requests[0].options.n
    for place, request in enumerate(requests):
        own = [output for output in sent if output.request_id == request.id]
        for output in own:
            writers[place * n + output.index].pass_over(output, repeat_text)
        if sum(output.finish_reason is not None for output in own) < n:
            left.append(request.after(own))
            their_writers += writers[place * n : (place + 1) * n]
    if not left:
        raise RequestError("resume", "every choice has already ended")
    return left, their_writers


class _Completion(ReplyWriter):
    def __init__(
        self, call: Call, body: CompletionBody, requests: list[Request], writers: list[ChoiceWriter]
    ) -> None:
        super().__init__(call, body, requests, "cmpl", "text_completion")
        self._writers, self._n = writers, requests[0].options.n

    def choice(self, output: Output) -> ChoiceJson:
        return self._writers[self.call.places[output.request_id] * self._n + output.index].write(
            output
        )
