"""The route that answers `Client` and `AsyncClient`, whichever of their methods was called."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import fastapi
from pydantic import Field
from pydantic_core import to_json

from serve_app.api.bodies import ListOf
from serve_app.api.call import Call
from serve_app.api.errors import HttpError
from serve_app.api.limits import (
    MAX_CALL_SEQUENCES,
    CallTooLargeError,
    within_limits,
)
from serve_app.api.replies import EventStream, encoding_cost
from serve_app.api.resuming import Resume, fingerprint, received
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.model.config import ModelConfig
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.calls.types import Method, ModelCall
from serve_app.protocol.calls.wire import CALLS_PATH, TOO_LARGE, call_from_wire, to_wire
from serve_app.protocol.internals import size_refusal
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import MAX_POOLED_INPUTS
from serve_app.settings.declared import Declared

router = fastapi.APIRouter()


class _CallBody(Declared):
    """A `ModelCall`, and the tokens that the client already has if it is resuming a stream."""

    method: Method
    inputs: list[Any] = Field(min_length=1)
    options: dict[str, Any]
    own: dict[str, list[Any]] = Field(default_factory=dict)
    shared: list[Any] = Field(default_factory=list)
    stream: bool = False
    indices: ListOf[int]
    total: int = Field(ge=1, le=2**31)
    resume: Resume = None

    noun = "a supported field"
    of_a_request = True


@router.post(CALLS_PATH, include_in_schema=False)
async def answer_call(http: fastapi.Request) -> fastapi.Response:
    """Run a call, and send its answers as server-sent events, each as soon as it is complete."""
    call = Call.of(http)
    method = (await call.given()).get("method")
    try:
        plan, requests, model_version = await call.read(
            _translate,
            slow=method == "chat",
            lane="read" if method in ("generate", "chat") else "tokenize",
        )
    except CallTooLargeError as error:
        raise HttpError(TOO_LARGE, str(error), param=error.field) from None
    batches = await call.start(requests)

    def event(outputs: list[Output]) -> bytes:
        answers = [(index, to_wire(value)) for index, value in plan.read(outputs)]
        if not answers:
            return b""
        data = {"model_version": model_version, "answers": answers}
        # Python's JSON parser reads Infinity, which a log-probability or a perplexity can be.
        return b"data: %b\n\n" % to_json(data, inf_nan_mode="constants")

    async def events() -> AsyncIterator[bytes]:
        async for outputs in batches:
            yield await call.write(partial(event, outputs), sum(map(encoding_cost, outputs)))

    return EventStream(events())


def _translate(
    call: Call, given: dict[str, Any], model: ServedModel
) -> tuple[Plan, list[Request], str]:
    body = _CallBody.of(given)
    if len(set(body.indices)) != len(body.indices) or len(body.indices) != len(body.inputs):
        raise RequestError("indices", "must have a different number for each input")
    if body.stream and body.method not in ("generate", "chat"):
        raise RequestError("stream", f"cannot be combined with {body.method}")
    asked = call_from_wire(**{name: value for name, value in body if name != "resume"})
    plan = Plan(model.processor, asked, call.service.settings.lenient)
    requests = _within_limits(plan, asked, model.info.config)
    model_version = fingerprint(model.info, requests[0])
    if body.resume:
        sent = received(body.resume, requests, model.processor)
        plan.read(sent)  # A chat's parsers must have seen the text that was already sent.
        requests = [
            request.after(output for output in sent if output.request_id == request.id)
            for request in requests
        ]
        if not all(request.unfinished_choices for request in requests):
            raise RequestError("resume", "every choice of a prompt has already ended")
    return plan, requests, model_version


def _within_limits(plan: Plan, asked: ModelCall, config: ModelConfig) -> list[Request]:
    """Return the plan's requests, or raise CallTooLargeError so that the client splits its call."""
    if len(asked.inputs) > asked.most_inputs:
        raise CallTooLargeError("inputs", f"one call may have at most {asked.most_inputs} inputs")
    # A call that can be split never has its prompts share the limits, which would shorten them.
    requests = within_limits(
        plan.requests(),
        MAX_POOLED_INPUTS if asked.pools else MAX_CALL_SEQUENCES,
        may_shorten=len(asked.inputs) == 1,
    )
    if refusal := size_refusal(requests, config):
        raise CallTooLargeError(refusal.field, refusal.problem)
    if not requests[0].return_logits:
        return requests
    # A resumed stream would lack the logits of its earlier tokens, so these are sent whole.
    return [replace(request, stream=False) for request in requests]
