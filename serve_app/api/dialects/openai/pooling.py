"""OpenAI's POST /v1/embeddings, and vLLM's POST /classify."""

import time
from collections.abc import Callable
from typing import Any, Literal

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Prompts, documented_body, prompt_list, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import NO_EFFECT
from serve_app.api.dialects.openai.methods import OPTIONS
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import within_limits
from serve_app.api.replies import Json, encode
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError, naming_item
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import MAX_POOLED_INPUTS, Options
from serve_app.protocol.pooling import (
    Classifying,
    Embedding,
    EmbeddingOptions,
    Truncation,
    packed_vector,
)

router = fastapi.APIRouter(tags=["openai"], responses=DOCUMENTED_ERRORS)

_FOREIGN_IDS_ADVICE = (
    "token ids may be another tokenizer's, which would give wrong vectors. Send text instead: in "
    "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. If they are this model's "
    "own ids, set check_token_ids to false"
)


class _InputBody(ModelBody, Truncation):
    input: Prompts = Field(examples=[["The river rose all night.", "A cat sat on the mat."]])
    user: str | None = NO_EFFECT

    noun = ModelBody.noun

    def options(self, **overrides: Any) -> Options:
        """Leave out truncate_prompt_tokens, which means something else as a generation option."""
        return super().options(truncate_prompt_tokens=None, **overrides)

    def inputs(self) -> list[Prompt]:
        return prompt_list("input", self.input, MAX_POOLED_INPUTS)


class EmbeddingsBody(_InputBody, EmbeddingOptions):
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="base64 encodes little-endian float32 values."
    )
    check_token_ids: bool = Field(
        True, description="Refuse token ids, which may come from another tokenizer."
    )

    noun = ModelBody.noun


class ClassifyBody(_InputBody):
    pass


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Vector(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Vector]
    usage: Usage


class Classes(TypedDict):
    index: int
    label: str | None
    probs: list[float]
    logits: list[float]
    num_classes: int


class Classifications(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    labels: list[str]
    data: list[Classes]
    usage: Usage


_EMBEDDINGS = with_options(EmbeddingsBody, only=OPTIONS)
_CLASSIFY = with_options(ClassifyBody, only=OPTIONS)


@router.post(
    "/v1/embeddings", response_model=Embeddings, openapi_extra=documented_body(_EMBEDDINGS)
)
async def embeddings(http: fastapi.Request) -> fastapi.Response:
    """Return an embedding for each input."""
    call = Call.of(http)
    body, task, requests = await call.read(_read_embeddings, lane="tokenize")

    def item(index: int, output: Output) -> Vector:
        vector = task.result(output)
        if body.encoding_format == "base64":
            return Vector(object="embedding", index=index, embedding=packed_vector(vector))
        return Vector(object="embedding", index=index, embedding=vector.tolist())

    width = (await call.service.model()).info.config.width
    return await _reply(call, requests, item, width, {})


@router.post("/classify", response_model=Classifications, openapi_extra=documented_body(_CLASSIFY))
async def classify(http: fastapi.Request) -> fastapi.Response:
    """Return a classifier's label and probabilities for each input, or a reward model's score."""
    call = Call.of(http)
    task, requests = await call.read(_read_classify, lane="tokenize")
    labels = task.classifier.labels

    def item(index: int, output: Output) -> Classes:
        found = task.result(output)
        return Classes(
            index=index,
            label=found.label,
            probs=found.probs,
            logits=found.logits,
            num_classes=len(labels),
        )

    frame = {"id": f"classify-{call.id}", "created": int(time.time()), "labels": labels}
    return await _reply(call, requests, item, len(labels), frame)


def _read_embeddings(
    call: Call, given: dict[str, Any], model: ServedModel
) -> tuple[EmbeddingsBody, Embedding, list[Request]]:
    body = _EMBEDDINGS.read(call, given, model)
    truncate = body.truncate or call.service.settings.lenient
    task = Embedding(model.processor, body, body.options(), body.but(truncate=truncate))
    inputs = body.inputs()
    # LangChain sends tiktoken's ids, which for a short text cannot be told from this model's.
    if body.check_token_ids and not isinstance(inputs[0], str):
        raise RequestError("input", _FOREIGN_IDS_ADVICE)
    return body, task, _requests(call, task, inputs)


def _read_classify(
    call: Call, given: dict[str, Any], model: ServedModel
) -> tuple[Classifying, list[Request]]:
    body = _CLASSIFY.read(call, given, model)
    truncate = body.truncate or call.service.settings.lenient
    task = Classifying(model.processor, body.options(), body.but(truncate=truncate))
    return task, _requests(call, task, body.inputs())


def _requests(call: Call, task: Embedding | Classifying, inputs: list[Prompt]) -> list[Request]:
    call.field_names["prompt"] = "input"

    def checked(number: int, prompt: Prompt) -> Request:
        with naming_item(number, inputs):
            return task.request(prompt)

    return within_limits((checked(*numbered) for numbered in enumerate(inputs)), MAX_POOLED_INPUTS)


async def _reply(
    call: Call,
    requests: list[Request],
    item: Callable[[int, Output], object],
    numbers_per_item: int,
    frame: dict[str, Any],
) -> Json:
    outputs = await call.finish(requests)
    usage = Usage(prompt_tokens=call.usage.prompt_tokens, total_tokens=call.usage.prompt_tokens)

    def render() -> bytes:
        # Encode one item at a time, because each call holds the interpreter lock.
        items = b",".join(encode(item(*numbered)) for numbered in enumerate(outputs))
        rest = encode(frame | {"object": "list", "model": call.model, "usage": usage})
        return b'{"data":[%b],%b' % (items, rest.removeprefix(b"{"))

    return Json(await call.write(render, len(outputs) * numbers_per_item))
