"""OpenAI's POST /v1/chat/completions."""

import secrets
from typing import Any, Literal, NotRequired

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import documented_body, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.conversation import (
    ConversationBody,
    ScoredToken,
    conversation,
    scored_tokens,
)
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import NO_EFFECT, GeneratingBody, ReplyWriter, Usage
from serve_app.api.dialects.openai.logprobs import PromptLogprobs, prompt_logprobs
from serve_app.api.replies import DOCUMENTED_STREAM
from serve_app.api.resuming import received
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.chat.conversation import Conversation
from serve_app.protocol.chat.reply import CallPiece, ReplyPiece
from serve_app.protocol.messages import FinishReason, Output, Request

router = fastapi.APIRouter(tags=["openai"])

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
"""Maps each unsupported field to the values that ask for nothing. Any other value is refused."""
_PLACEHOLDER_MODELS = ("dummy", "tgi")
"""The `model` that Hugging Face's clients send when they are given only a URL."""


class ChatBody(GeneratingBody, ConversationBody):
    messages: list[Any] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    add_generation_prompt: bool = Field(
        True, description="End the prompt with the start of an assistant turn."
    )
    continue_final_message: bool = Field(False, description="Continue the last message.")
    prediction: dict[str, Any] | None = NO_EFFECT
    reasoning_effort: str | None = NO_EFFECT
    verbosity: str | None = NO_EFFECT


class Function(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: Function


class ChatMessage(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    tool_calls: NotRequired[list[ToolCall]]


class ChatLogprobs(TypedDict):
    content: list[ScoredToken]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | Literal["tool_calls"] | None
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
    """Generate the assistant's next message. With no `max_tokens`, it may fill the context."""
    return await (await Call.of(http).read(_translate, slow=True)).response()


def _translate(call: Call, given: dict[str, Any], model: ServedModel) -> ReplyWriter:
    call.field_names["prompt"] = "messages"
    for name, harmless in _UNSUPPORTED.items():
        if given.pop(name, None) not in (None, *harmless):
            why = "use tools" if "function" in name else "this model only reads and writes text"
            raise RequestError(name, f"is not supported: {why}")
    if given.get("model") in _PLACEHOLDER_MODELS:
        del given["model"]
    processor = model.processor
    body = _BODY.read(call, given, model)
    turn = conversation(
        call,
        processor,
        body,
        body.messages,
        body.options(),
        invite=body.add_generation_prompt,
        carry_on=body.continue_final_message,
        stream=body.stream,
        score_from=None if body.prompt_logprobs is None else 1,
    )
    request = turn.request
    sent = received(body.resume, [request], processor) if body.resume else []
    if sum(output.finish_reason is not None for output in sent) == request.options.n:
        raise RequestError("resume", "every choice has already ended")
    reply = _ChatReply(call, model, body, request.after(sent) if sent else request, turn)
    for output in sent:
        reply.skip(output)
    return reply


class _ChatReply(ReplyWriter):
    _body: ChatBody

    def __init__(
        self,
        call: Call,
        model: ServedModel,
        body: ChatBody,
        request: Request,
        turn: Conversation,
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(call, model, body, [request], "chatcmpl", kind)
        self._tokenizer = model.processor.tokenizer
        self._top = body.alternatives
        self._begun: set[int] = set()
        self._repeated: dict[int, ReplyPiece] = {}
        self._readers = [turn.reader() for _ in range(request.options.n)]

    def skip(self, sent: Output) -> None:
        """Parse the output that a resuming client already has, without sending it.

        The parser then trims white space only at the ends of the whole reply. With `repeat_text`,
        the skipped text is put at the start of the next chunk.
        """
        piece = self._readers[sent.index].read(sent.text, sent.finish_reason)
        if self._body.resume and self._body.resume.get("repeat_text"):
            self._repeated[sent.index] = piece

    def choice(self, output: Output) -> ChatChoice:
        reader = self._readers[output.index]
        repeated = self._repeated.pop(output.index, ReplyPiece())
        piece = reader.read(output.text, output.finish_reason)
        message = ChatMessage(content=repeated.text + piece.text)
        if output.index not in self._begun:
            message = ChatMessage(role="assistant", content=message["content"])
            self._begun.add(output.index)
        if calls := repeated.calls + piece.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(self._tool_call, calls))
        choice = ChatChoice(index=output.index, logprobs=None, finish_reason=output.finish_reason)
        if reader.calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._body.stream:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self._top is not None:
            choice["logprobs"] = {
                "content": scored_tokens(self._tokenizer, output.scores, self._top)
            }
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _tool_call(self, piece: CallPiece) -> ToolCall:
        written = ToolCall(function=Function(arguments=piece.arguments))
        if piece.name:
            function = Function(name=piece.name, arguments=piece.arguments)
            written = ToolCall(
                id=f"call_{secrets.token_hex(12)}", type="function", function=function
            )
        if self._body.stream:
            written["index"] = piece.number
        return written

    def top_level_fields(self, output: Output) -> dict[str, Any]:
        top = self._body.prompt_logprobs
        scores = output.prompt_scores
        if top is None or scores is None or output.index > 0:
            return {}
        return {"prompt_logprobs": prompt_logprobs(self._tokenizer, scores, top)}
