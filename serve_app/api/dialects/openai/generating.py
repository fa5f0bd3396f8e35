"""The request fields and the reply format that completions and chat completions share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import expected
from serve_app.api.call import Call
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.replies import DONE, EventStream, Json, encode, sse
from serve_app.api.resuming import Resume, fingerprint
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import MAX_LOGPROBS, Options

_StreamOption = Literal["include_usage", "continuous_usage_stats", "include_obfuscation"]
NO_EFFECT = Field(None, description="Has no effect, and is not logged.")


class GeneratingBody(ModelBody):
    stream: bool = Field(False, description="Send the reply in pieces, as server-sent events.")
    stream_options: dict[_StreamOption, bool | None] = Field(
        {}, description="`include_usage` ends a stream with a chunk that has the usage."
    )
    max_completion_tokens: int | None = Field(None, ge=0, description="Overrides `max_tokens`.")
    logprobs: Annotated[bool | int | None, expected("true, false or a whole number")] = Field(
        None, description=Options.model_fields["logprobs"].description
    )
    top_logprobs: int | None = Field(
        None,
        ge=0,
        le=MAX_LOGPROBS,
        description="The number of alternatives, when `logprobs` is `true`.",
    )
    prompt_logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="Score the prompt, with this many alternatives."
    )
    resume: Resume = Field(
        None, description="Continue a stream that broke, and send only the rest."
    )
    return_token_ids: bool = Field(False, description="Add the new tokens' ids to each choice.")
    # GPT-J's tokenizer adds neither special tokens nor spaces around them.
    add_special_tokens: bool | None = NO_EFFECT
    spaces_between_special_tokens: bool | None = NO_EFFECT
    user: str | None = NO_EFFECT

    @classmethod
    def read(cls, call: Call, given: dict[str, Any], model: ServedModel) -> Self:
        if given.get("max_completion_tokens") is not None:
            call.field_names["max_tokens"] = "max_completion_tokens"
        return super().read(call, given, model)

    @property
    def alternatives(self) -> int | None:
        """The number of alternatives to show for each new token, or None for no logprobs."""
        if self.logprobs is True:
            return self.top_logprobs or 0
        if self.top_logprobs and self.top_logprobs != self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return None if self.logprobs is False else self.logprobs

    def options(self, **overrides: Any) -> Options:
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        logprobs = self.alternatives
        if self.prompt_logprobs is not None and (logprobs or 0) >= 0:
            # The engine has one number of alternatives, for both the prompt and the output.
            logprobs = max(logprobs or 0, self.prompt_logprobs)
        return super().options(logprobs=logprobs, **overrides)


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class ReplyWriter(ABC):
    """Runs a call's requests, and formats their outputs as one reply or as a stream."""

    def __init__(
        self,
        call: Call,
        model: ServedModel,
        body: GeneratingBody,
        requests: list[Request],
        prefix: str,
        kind: str,
    ) -> None:
        self.call = call
        self._body = body
        self._requests = requests
        self._envelope: dict[str, Any] = {
            "id": f"{prefix}-{call.id}",
            "object": kind,
            "created": int(time.time()),
            "model": model.name_for(requests[0]),
            "system_fingerprint": fingerprint(model.info, requests[0]),
            "choices": [],
        }
        if body.stream_options.get("include_usage"):
            self._envelope["usage"] = None
        self._sent_tokens = 0

    @abstractmethod
    def choice(self, output: Output) -> object:
        """Return the JSON value of a choice, or in a stream, of the choice's next piece."""

    def top_level_fields(self, output: Output) -> dict[str, Any]:
        """Return the fields that an output adds to the reply, outside its list of choices."""
        return {}

    async def response(self) -> fastapi.Response:
        if self._body.stream:
            return EventStream(self._stream(await self.call.start(self._requests)))
        outputs = await self.call.finish(self._requests)
        return Json(await self.call.write(partial(self._whole, outputs), _size(outputs)))

    def _whole(self, outputs: list[Output]) -> bytes:
        # Encoding holds the GIL, so encode one choice at a time and let the event loop run.
        choices = b",".join(encode(self.choice(output)) for output in outputs)
        usage = {"usage": self._usage(self.call.usage.new_tokens)}
        envelope = encode(self._envelope | usage | self.top_level_fields(outputs[0]))
        return envelope.replace(b'"choices":[]', b'"choices":[%b]' % choices, 1)

    async def _stream(self, batches: AsyncIterator[list[Output]]) -> AsyncIterator[bytes]:
        async for outputs in batches:
            yield await self.call.write(partial(self._chunks, outputs), _size(outputs))
        if "usage" in self._envelope:
            yield sse(self._envelope | {"usage": self._usage(self.call.usage.new_tokens)})
        yield DONE

    def _chunks(self, outputs: list[Output]) -> bytes:
        chunks = []
        for output in outputs:
            chunk = (
                self._envelope | {"choices": [self.choice(output)]} | self.top_level_fields(output)
            )
            if self._body.stream_options.get("continuous_usage_stats"):
                self._sent_tokens += len(output.token_ids)
                chunk["usage"] = self._usage(self._sent_tokens)
            chunks.append(sse(chunk))
        return b"".join(chunks)

    def _usage(self, new_tokens: int) -> Usage:
        usage = self.call.usage
        return Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=new_tokens,
            total_tokens=usage.prompt_tokens + new_tokens,
            prompt_tokens_details={"cached_tokens": usage.cached_tokens},
        )


def _size(outputs: list[Output]) -> int:
    """Estimate the work of formatting the outputs, in tokens."""
    return sum(1 + len(output.scores) + len(output.prompt_scores or ()) for output in outputs)
