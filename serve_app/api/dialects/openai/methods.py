"""Runs a route's body as a method of the Python interface, so that both behave alike."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from serve_app.api.bodies import prompt_list
from serve_app.api.call import Call
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import within_limits
from serve_app.api.replies import encoding_cost
from serve_app.api.served_model import ServedModel
from serve_app.interface.arguments import model_call
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.calls.types import Method
from serve_app.protocol.messages import Request
from serve_app.protocol.options import READING_OPTIONS

OPTIONS = (*READING_OPTIONS, "priority")
"""The options of a route that generates nothing."""


async def run_method(
    call: Call,
    method: Method,
    body_type: type[ModelBody],
    inputs_field: str,
    render: Callable[[list[Any]], bytes],
) -> bytes:
    """Run `method` on the call's body, and return what `render` makes of its results, in order.

    The body's `inputs_field` holds the method's inputs, and its other fields are the arguments.
    """

    def translate(
        call: Call, given: dict[str, Any], model: ServedModel
    ) -> tuple[Plan, list[Request]]:
        arguments = dict(body_type.read(call, given, model))
        del arguments["model"]
        inputs = prompt_list(inputs_field, arguments.pop(inputs_field))
        plan = Plan(model.processor, model_call(method, inputs, arguments))
        return plan, within_limits(plan.requests())

    plan, requests = await call.read(translate, lane="tokenize")
    outputs = await call.finish(requests)

    def write() -> bytes:
        return render([answer.value for answer in sorted(plan.read(outputs), key=itemgetter(0))])

    return await call.write(write, sum(map(encoding_cost, outputs)))
