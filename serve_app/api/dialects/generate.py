"""The dialects of two earlier GPT-J servers, which `api/generate_route.py` chooses between."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Body, with_options
from serve_app.api.call import Call
from serve_app.api.dialect import Dialect
from serve_app.api.replies import DONE, EventStream, Json, sse
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request


class GenerateBody(Body):
    stream: bool = Field(False, description="Send the reply in pieces, as server-sent events.")

    fixed: ClassVar[Mapping[str, tuple[bool, ...]]] = {"return_full_text": (True,), "echo": (True,)}


class TextBody(GenerateBody):
    """The request body of devforth/gpt-j-6b-gpu."""

    text: str = Field(examples=["Once upon a time"])
    generate_tokens_limit: int = Field(100, ge=0, description="The most tokens to generate.")


class PromptBody(GenerateBody):
    """The request body of gpt-j-api-huggingface."""

    prompt: str = Field(examples=["Once upon a time"])
    max_length: int = Field(20, ge=1, description="The most tokens, counting the prompt's.")


class GenerateError(TypedDict, total=False):
    """The error object of POST /generate.

    The message is in `error` if the request had `text`, and otherwise in `detail`. Both are set if
    the request could not be read.
    """

    error: str
    detail: str


class TextReply(TypedDict):
    completion: str


class PromptReply(TypedDict):
    output: str


@dataclass(frozen=True)
class Variant:
    """The field names and behaviour of one of the two /generate dialects, `TEXT` or `PROMPT`."""

    body: type[GenerateBody]
    prompt_key: str
    length_key: str
    length_counts_prompt: bool
    reply_key: str
    dialect: Dialect


TEXT = Variant(
    body=with_options(TextBody, skip=["logprobs"], max_tokens=None, top_p=0.7),
    prompt_key="text",
    length_key="generate_tokens_limit",
    length_counts_prompt=False,
    reply_key="completion",
    dialect=Dialect([], lambda error: {"error": error.message}),
)
PROMPT = Variant(
    body=with_options(PromptBody, skip=["logprobs"], max_tokens=None, top_k=50),
    prompt_key="prompt",
    length_key="max_length",
    length_counts_prompt=True,
    reply_key="output",
    dialect=Dialect([], lambda error: {"detail": error.message}),
)


async def answer(call: Call, variant: Variant) -> fastapi.Response:
    """Continue the body's prompt. The reply holds the prompt and the new text."""
    prompt, request = await call.read(partial(_translate, variant=variant))
    bare = variant is PROMPT and call.service.settings.bare_output

    def reply(text: str) -> object:
        return text if bare else {variant.reply_key: text}

    async def chunks(batches: AsyncIterator[list[Output]]) -> AsyncIterator[bytes]:
        yield sse(reply(prompt))
        async for outputs in batches:
            if text := "".join(output.text for output in outputs):
                yield sse(reply(text))
        yield DONE

    if request.stream:
        return EventStream(chunks(await call.start([request])))
    (output,) = await call.finish([request])
    return Json(reply(prompt + output.text))


def _translate(
    call: Call, given: dict[str, Any], model: ServedModel, variant: Variant
) -> tuple[str, Request]:
    processor = model.processor
    given = {name: value for name, value in given.items() if value is not None}
    if ("text" in given) == ("prompt" in given):
        raise RequestError("body", "must have either text or prompt")
    if given.pop("logprobs", False) is not False:
        raise RequestError("logprobs", "is not supported on /generate; use /v1/completions")
    body = call.checked(variant.body, given, model.adapters)
    body = body.with_defaults(processor.defaults(vars(body)["adapter"]))
    call.field_names["prompt"] = variant.prompt_key
    prompt = getattr(body, variant.prompt_key)
    length = getattr(body, variant.length_key)
    has_length = variant.length_key in given
    options = body.options()
    if options.limits_length and has_length:
        raise RequestError("max_tokens", f"cannot be combined with {variant.length_key}")
    if not options.limits_length:
        call.field_names["max_tokens"] = variant.length_key
        used = _prompt_length(processor, body, prompt) if variant.length_counts_prompt else 0
        if has_length and 0 < length <= used:
            problem = f"is {length}, but it counts the prompt, which has {used} tokens"
            raise RequestError("max_tokens", problem)
        # If the prompt alone fills the default length, that length counts only new tokens.
        length = length - used if used < length else length
        if has_length:
            options = body.options(max_tokens=length)
    if options.n > 1:
        raise RequestError("n", "must be 1, as /generate returns one text; use /v1/completions")
    cut = call.service.settings.lenient
    request = processor.request(prompt, options, stream=body.stream, cut=cut, default_tokens=length)
    return prompt, request


def _prompt_length(processor: InputProcessor, body: Body, prompt: str) -> int:
    """Return the prompt's token count after any truncation. An empty prompt counts as 1."""
    return len(processor.request(prompt, body.options(max_tokens=1, min_tokens=0)).prompt)
