"""OpenAI's POST /v1/chat/completions."""

from typing import Any, Literal, NotRequired

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import documented_body, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import NO_EFFECT, GeneratingBody, ReplyWriter, Usage
from serve_app.api.dialects.openai.prompt_logprobs import PromptLogprobs, prompt_logprobs
from serve_app.api.dialects.openai.resuming import received
from serve_app.api.limits import within_limits
from serve_app.api.replies import DOCUMENTED_STREAM
from serve_app.errors import RequestError
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.chat.prompt import ReplyText, chat_prompt, with_chat_stops
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import FinishReason, Output, Request

router = fastapi.APIRouter(tags=["openai"])

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
"""With the values that ask for nothing. Not even a lenient server ignores the others."""
_NO_NAME = ("dummy", "tgi")
"""What Hugging Face's clients call the model when they are given only a URL."""


class ChatBody(GeneratingBody):
    messages: list[Any] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    add_generation_prompt: bool = Field(True, description="End the prompt with the reply's start.")
    continue_final_message: bool = Field(False, description="Carry on with the last message.")
    metadata: dict[str, Any] | None = NO_EFFECT
    parallel_tool_calls: bool | None = NO_EFFECT
    prompt_cache_key: str | None = NO_EFFECT
    prompt_cache_retention: str | None = NO_EFFECT
    safety_identifier: str | None = NO_EFFECT
    service_tier: str | None = NO_EFFECT
    store: bool | None = NO_EFFECT


class Said(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[ScoredToken]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[Said]
    delta: NotRequired[Said]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChatChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]
    usage: NotRequired[Usage | None]


_BODY = with_options(ChatBody, skip=["logprobs"], max_tokens=None, skip_special_tokens=True)


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses=DOCUMENTED_STREAM | DOCUMENTED_ERRORS,
    openapi_extra=documented_body(_BODY),
)
async def chat_completions(http: fastapi.Request) -> fastapi.Response:
    """Answer a conversation. With no `max_tokens`, the reply may fill the context."""
    return await (await Call.of(http).read(_translate, slow=True)).response()


def _translate(call: Call, given: dict[str, Any], processor: InputProcessor) -> ReplyWriter:
    call.field_names["prompt"] = "messages"
    for name, harmless in _UNSUPPORTED.items():
        if given.pop(name, None) not in (None, *harmless):
            raise RequestError(name, "is not supported: this model only reads and writes text")
    if given.get("model") in _NO_NAME:
        del given["model"]
    body = _BODY.read(call, given)
    options = body.options()
    make = processor.maker(
        with_chat_stops(processor, options),
        stream=body.stream,
        score_from=None if body.prompt_logprobs is None else 1,
        cut=call.service.settings.lenient,
        default_tokens=None,
    )
    prompt = chat_prompt(
        processor,
        processor.chat_format(options),
        checked_messages(body.messages),
        invite=body.add_generation_prompt,
        carry_on=body.continue_final_message,
    )
    [request] = within_limits([make(prompt)])
    sent = received(body.resume, [request], processor) if body.resume else []
    if sum(output.finish_reason is not None for output in sent) == options.n:
        raise RequestError("resume", "every choice has already ended")
    reply = _ChatReply(call, body, [request.after(sent) if sent else request], processor)
    for output in sent:
        reply.pass_over(output)
    return reply


class _ChatReply(ReplyWriter):
    _body: ChatBody

    def __init__(
        self, call: Call, body: ChatBody, requests: list[Request], processor: InputProcessor
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(call, body, requests, "chatcmpl", kind)
        [request] = requests
        self._tokenizer = processor.tokenizer
        self._top = body.alternatives
        self._begun: set[int] = set()
        self._repeated: dict[int, str] = {}
        self._texts = [
            ReplyText(
                processor.chat_format(request.options),
                constrained=bool(request.grammar),
                begun=body.continue_final_message,
            )
            for _ in range(request.options.n)
        ]

    def pass_over(self, sent: Output) -> None:
        """As if it had been written, so that only the whole reply's ends are trimmed."""
        text = self._texts[sent.index].read(sent.text)
        if self._body.resume and self._body.resume.get("repeat_text"):
            self._repeated[sent.index] = text

    def choice(self, output: Output) -> ChatChoice:
        repeated = self._repeated.pop(output.index, "")
        said = Said(content=repeated + self._texts[output.index].read(output.text))
        if output.index not in self._begun:
            said = Said(role="assistant", content=said["content"])
            self._begun.add(output.index)
        choice = ChatChoice(index=output.index, logprobs=None, finish_reason=output.finish_reason)
        if self._body.stream:
            choice["delta"] = said
        else:
            choice["message"] = said
        if self._top is not None:
            choice["logprobs"] = {
                "content": [
                    {
                        **self._describe(score.token, score.logprob),
                        "top_logprobs": [
                            self._describe(*other) for other in score.top[: self._top]
                        ],
                    }
                    for score in output.scores
                ]
            }
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def beside_choices(self, output: Output) -> dict[str, Any]:
        top = self._body.prompt_logprobs
        scores = output.prompt_scores
        if top is None or scores is None or output.index > 0:
            return {}
        return {"prompt_logprobs": prompt_logprobs(self._tokenizer, scores, top)}

    def _describe(self, token: int, logprob: float) -> Alternative:
        label = self._tokenizer.label(token)
        data = self._tokenizer.token_bytes(token)
        return Alternative(token=label, logprob=logprob, bytes=list(data))
