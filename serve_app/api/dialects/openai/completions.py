"""OpenAI's POST /v1/completions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NotRequired

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Prompts, documented_body, prompt_list, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import GeneratingBody, ReplyWriter, Usage
from serve_app.api.dialects.openai.logprobs import (
    Logprobs,
    PromptLogprobs,
    TextOffsets,
    add_scores,
    prompt_logprobs,
)
from serve_app.api.limits import within_limits
from serve_app.api.replies import DOCUMENTED_STREAM
from serve_app.api.resuming import received
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError, naming_item
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.messages import FinishReason, Output, Request
from serve_app.protocol.spelling import Spelling
from serve_app.protocol.tokenizer import Tokenizer

router = fastapi.APIRouter(tags=["openai"])


class CompletionBody(GeneratingBody):
    prompt: Prompts = Field(
        "",
        description="The text or token ids to continue. An empty prompt starts a new document.",
        examples=["Once upon a time"],
    )
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the new text.")


class ChoiceJson(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    token_ids: NotRequired[list[int]]
    beam_score: NotRequired[float]


class CompletionJson(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChoiceJson]
    usage: NotRequired[Usage | None]


def echoed_text(tokenizer: Tokenizer, prompt: str | Sequence[int], request: Request) -> str:
    """Return the text that `echo` shows: the prompt as sent, or what truncation left of it."""
    if not prompt:
        return ""
    if isinstance(prompt, str) and len(request.prompt) != request.options.truncate_prompt_tokens:
        return prompt
    # If the ids end inside a character, that character belongs to the new text.
    return Spelling().read(tokenizer.spell(request.prompt))[0]


class ChoiceWriter:
    """Formats one choice of a completion, either whole or as stream chunks that add up to it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        index: int,
        echo: str | None,
        body: GeneratingBody,
    ) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._index = index
        self._echo = echo
        self._with_ids = body.return_token_ids
        self._top = body.alternatives
        self._prompt_top = body.prompt_logprobs
        self._repeated = ""
        self._begun = False

    def write(self, output: Output) -> ChoiceJson:
        echo = None if self._begun else self._echo
        choice: ChoiceJson = {
            "index": self._index,
            "text": (echo or self._repeated) + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if self._top is not None:
            choice["logprobs"] = self._logprobs(output, echo, self._top)
        if self._prompt_top is not None and output.prompt_scores is not None:
            scores = output.prompt_scores
            choice["prompt_logprobs"] = prompt_logprobs(self._tokenizer, scores, self._prompt_top)
        if self._with_ids:
            choice["token_ids"] = output.token_ids
        if output.beam_score is not None:
            choice["beam_score"] = output.beam_score
        self._begun = True
        self._repeated = ""
        return choice

    def skip(self, sent: Output, repeat_text: bool) -> None:
        """Skip the tokens that a resuming client already has, so that later offsets count them.

        With `repeat_text`, their text is put at the start of the next chunk.
        """
        if repeat_text:
            self._repeated = (self._echo or "") + sent.text
        self._begun = True
        self._advance(sent.token_ids)

    def _logprobs(self, output: Output, echo: str | None, top: int) -> Logprobs:
        tokenizer = self._tokenizer
        table = Logprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        if echo is not None:
            prompt = self._request.prompt
            table["tokens"].append(tokenizer.label(prompt[0]))
            table["token_logprobs"].append(None)
            table["top_logprobs"].append(None)
            add_scores(table, tokenizer, output.prompt_scores or (), top)
            offsets = TextOffsets(Spelling()).read(map(tokenizer.token_bytes, prompt))
            # Offsets can overshoot if the tokenizer normalised the prompt, or the prompt was empty.
            if max(offsets) > len(echo):
                offsets = [min(offset, len(echo)) for offset in offsets]
            table["text_offset"] = offsets
        add_scores(table, tokenizer, output.scores, top)
        table["text_offset"] += self._advance([score.token for score in output.scores])
        return table

    @cached_property
    def _offsets(self) -> TextOffsets:
        spelling = Spelling.before_output(self._request, self._tokenizer)
        return TextOffsets(spelling, len(self._echo or ""))

    def _advance(self, tokens: list[int]) -> list[int]:
        """Move past new tokens, and return their offsets in the choice's text."""
        skips = self._request.options.skip_special_tokens
        return self._offsets.read(self._tokenizer.shown_bytes(token, skips) for token in tokens)


_BODY = with_options(CompletionBody, skip=["logprobs"])


@router.post(
    "/v1/completions",
    response_model=CompletionJson,
    responses=DOCUMENTED_STREAM | DOCUMENTED_ERRORS,
    openapi_extra=documented_body(_BODY),
)
async def completions(http: fastapi.Request) -> fastapi.Response:
    """Continue one prompt or several. Choice `i * n + j` is choice `j` of prompt `i`."""
    return await (await Call.of(http).read(_translate)).response()


def _translate(call: Call, given: dict[str, Any], model: ServedModel) -> ReplyWriter:
    # Some clients send every OpenAI field, and an empty suffix changes nothing.
    if given.pop("suffix", None) not in (None, ""):
        raise RequestError("suffix", "is not supported: GPT-J cannot fill in the middle of a text")
    processor = model.processor
    body = _BODY.read(call, given, model)
    options = body.options()
    prompts = prompt_list("prompt", body.prompt)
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
        sent = received(body.resume, requests, processor)
        repeat_text = body.resume.get("repeat_text")
        requests, writers = _remaining(requests, writers, sent, bool(repeat_text))
    return _Completion(call, model, body, requests, writers)


def _remaining(
    requests: list[Request], writers: list[ChoiceWriter], sent: list[Output], repeat_text: bool
) -> tuple[list[Request], list[ChoiceWriter]]:
    """Return the requests that a resumed stream has yet to finish, and their choices' writers.

    `sent` holds the outputs that the client already has.
    """
    left = []
    their_writers = []
    n = requests[0].options.n
    for place, request in enumerate(requests):
        own = [output for output in sent if output.request_id == request.id]
        for output in own:
            writers[place * n + output.index].skip(output, repeat_text)
        if sum(output.finish_reason is not None for output in own) < n:
            left.append(request.after(own))
            their_writers += writers[place * n : (place + 1) * n]
    if not left:
        raise RequestError("resume", "every choice has already ended")
    return left, their_writers


class _Completion(ReplyWriter):
    def __init__(
        self,
        call: Call,
        model: ServedModel,
        body: CompletionBody,
        requests: list[Request],
        writers: list[ChoiceWriter],
    ) -> None:
        super().__init__(call, model, body, requests, "cmpl", "text_completion")
        self._writers = writers
        self._n = requests[0].options.n

    def choice(self, output: Output) -> ChoiceJson:
        first_choice = self.call.positions[output.request_id] * self._n
        return self._writers[first_choice + output.index].write(output)
