"""TGI's routes and its error object."""

from collections.abc import AsyncIterator
from functools import partial
from statistics import fmean
from typing import Any

import fastapi
from typing_extensions import TypedDict

from serve_app import __version__
from serve_app.api.bodies import documented_body
from serve_app.api.call import Call
from serve_app.api.dialects.tgi.parameters import TgiBody, TgiRequest, translate
from serve_app.api.dialects.tgi.tokens import Generated, TokenWriter
from serve_app.api.errors import HttpError, documented_errors
from serve_app.api.replies import EventStream, Json, encode, sse
from serve_app.protocol.messages import Output
from serve_app.protocol.options import MAX_CHOICES, MAX_STOPS

_ERROR_TYPES = {
    401: "unauthorized",
    429: "overloaded",
    500: "generation",
}
_BODY = documented_body(TgiBody)


class TgiError(TypedDict):
    error: str
    error_type: str


def error_body(error: HttpError) -> TgiError:
    other = "validation" if error.status < 500 else "incomplete_generation"
    return TgiError(error=error.message, error_type=_ERROR_TYPES.get(error.status, other))


router = fastapi.APIRouter(tags=["tgi"], responses=documented_errors(TgiError))


@router.post("/", response_model=list[Generated], openapi_extra=_BODY)
async def generate_or_stream(http: fastapi.Request) -> fastapi.Response:
    """Continue `inputs`, and return a list of one reply, or a stream if `stream` is true.

    On this route, `return_full_text` is true by default.
    """
    return await answer(Call.of(http), stream=None)


@router.post("/generate_stream", openapi_extra=_BODY)
async def generate_stream(http: fastapi.Request) -> fastapi.Response:
    """Continue `inputs`, and send an event for each token. The last event has the whole text."""
    return await answer(Call.of(http), stream=True)


@router.get("/info")
async def info(http: fastapi.Request) -> fastapi.Response:
    """Return the model's name and the server's limits."""
    service = Call.of(http).service
    model = await service.model()
    context = model.info.config.context
    return Json(
        {
            "model_id": model.names.public[0],
            "model_sha": None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.engine_client.most_prompts(),
            "max_best_of": MAX_CHOICES,
            "max_stop_sequences": MAX_STOPS,
            "max_input_tokens": context - 1,
            "max_total_tokens": context,
            "validation_workers": 1,
            "max_client_batch_size": 1,
            "router": "gptj-serve",
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }
    )


async def answer(call: Call, stream: bool | None) -> fastapi.Response:
    """Answer a call to generate. `stream` is None on POST /, where the body decides."""
    tgi_request = await call.read(partial(translate, stream=stream))
    at_root = stream is None
    full_text = tgi_request.parameters.return_full_text
    writer = partial(TokenWriter, tgi_request, at_root if full_text is None else full_text)
    if tgi_request.request.stream:
        return EventStream(_events(await call.start([tgi_request.request]), writer()))
    choices = await call.finish([tgi_request.request])

    def render() -> bytes:
        best, *others = (writer().whole(choice) for choice in _ranked(tgi_request, choices))
        if others and "details" in best:
            best["details"]["best_of_sequences"] = list(map(_flattened, others))
        return encode([best] if at_root else best)

    tokens = call.usage.new_tokens + len(choices[0].prompt_scores or ())
    return Json(await call.write(render, tokens))


async def _events(
    batches: AsyncIterator[list[Output]], writer: TokenWriter
) -> AsyncIterator[bytes]:
    async for outputs in batches:
        yield b"".join(sse(piece) for output in outputs for piece in writer.events(output))


def _ranked(tgi_request: TgiRequest, choices: list[Output]) -> list[Output]:
    """Sort `best_of` choices by their mean token log-probability, best first."""
    if tgi_request.parameters.best_of == 1:
        return choices
    return sorted(choices, key=lambda choice: -fmean(score.logprob for score in choice.scores))


def _flattened(other: Generated) -> dict[str, Any]:
    return {"generated_text": other["generated_text"], **other["details"]}
