"""POST /hidden_states and POST /lens, which read the residual stream."""

import fastapi
import numpy as np
import safetensors.numpy
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Prompts, documented_body, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.methods import OPTIONS, run_method
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.replies import Json, encode_results
from serve_app.protocol.arrays import Floats
from serve_app.protocol.internals import Lens, LensOptions, StatesOptions

router = fastapi.APIRouter(tags=["internals"], responses=DOCUMENTED_ERRORS)

_BINARY = "application/octet-stream"
_DOCUMENTED_STATES = {
    "description": 'A safetensors file. Tensor "0" has the first prompt\'s states, and so on.',
    "content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}},
}


class StatesBody(ModelBody, StatesOptions):
    prompt: Prompts = Field(examples=["The capital of France is"])

    noun = ModelBody.noun


class LensBody(ModelBody, LensOptions):
    prompt: Prompts = Field(examples=["The capital of France is"])

    noun = ModelBody.noun


class LensJson(TypedDict):
    tokens: list[str]
    layers: list[int]
    positions: list[int]
    top_tokens: list[list[list[str]]]
    token_ids: list[list[list[int]]]
    logprobs: list[list[list[float]]]


class Lenses(TypedDict):
    results: list[LensJson]


_STATES = with_options(StatesBody, only=OPTIONS)
_LENS = with_options(LensBody, only=OPTIONS)


@router.post(
    "/hidden_states",
    response_class=fastapi.Response,
    responses={200: _DOCUMENTED_STATES},
    openapi_extra=documented_body(_STATES),
)
async def hidden_states(http: fastapi.Request) -> fastapi.Response:
    """Return each prompt's hidden states, as a float32 tensor of [layers, positions, width]."""
    data = await run_method(Call.of(http), "hidden_states", _STATES, "prompt", _as_safetensors)
    return fastapi.Response(data, media_type=_BINARY)


@router.post("/lens", response_model=Lenses, openapi_extra=documented_body(_LENS))
async def lens(http: fastapi.Request) -> fastapi.Response:
    """Return each layer's likeliest next tokens, as lists of [layers, positions, top]."""
    return Json(await run_method(Call.of(http), "lens", _LENS, "prompt", _as_json))


def _as_safetensors(states: list[Floats]) -> bytes:
    named = {str(index): np.ascontiguousarray(array) for index, array in enumerate(states)}
    return safetensors.numpy.save(named)


def _as_json(lenses: list[Lens]) -> bytes:
    return encode_results(
        vars(one) | {"token_ids": one.token_ids.tolist(), "logprobs": one.logprobs.tolist()}
        for one in lenses
    )
