"""One HTTP request, with the methods by which a route parses it, runs it and formats the reply."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Container, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from serve_app.api.adapters import adapter_names_in
from serve_app.api.bodies import B, json_object
from serve_app.api.dialect import Dialect
from serve_app.api.errors import HttpError
from serve_app.api.field_checks import checked_body
from serve_app.api.keys import NO_KEY, Key
from serve_app.api.lanes import Kind
from serve_app.api.served_model import ServedModel
from serve_app.api.service import Service
from serve_app.api.usage import CallUsage
from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import ModelConfig
from serve_app.protocol.internals import internal_field, returned_numbers, size_refusal
from serve_app.protocol.messages import Output, Request, merge_outputs
from serve_app.settings.api import INTERNALS_REFUSED

T = TypeVar("T")

SCOPE_KEY = "gptj.call"
HUNG_UP = 499
"""The status that is logged when the client disconnects before the reply ends, as in nginx."""
_TRIVIAL_BODY_BYTES = 2048
_TRIVIAL_TOKENS = 64
_REPLY_BYTES_PER_TOKEN = 16
_MOST_NUMBERS_WITHOUT_A_TURN = 2**24


@dataclass
class Call:
    """The state of one HTTP request, which the middleware and the route share."""

    service: Service
    id: str
    dialect: Dialect
    route: str = "other"
    """The route's declared path, and not the URL's, so that it is safe as a metric label."""
    key: Key = NO_KEY
    has_internals: bool = False
    """Whether the caller may have hidden states, the lens, raw logits and vectors by value."""
    model: str = ""
    """The served name of the model or adapter, or empty until requests are submitted."""
    field_names: dict[str, str] = field(default_factory=dict)
    """Maps our name for a field to the client's name for it, which error messages then use."""
    body: bytearray = field(default_factory=bytearray)
    status: int | None = None
    """The HTTP status, once the reply has begun. A later hang-up or error replaces it."""
    complete: bool = False
    """True once the reply's last byte has been sent."""
    refused_field: str | None = None
    positions: dict[str, int] = field(default_factory=dict)
    """Maps the id of each submitted request to its index in the call."""
    usage: CallUsage = field(default_factory=CallUsage)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Callbacks that run when the call ends, for any reason. One aborts its unfinished requests."""
    _given: dict[str, Any] | None = None

    @staticmethod
    def of(http: Mapping[str, Any]) -> "Call":
        """Return the call that belongs to a Starlette request or an ASGI scope."""
        call: Call = http[SCOPE_KEY]
        return call

    async def given(self) -> dict[str, Any]:
        """Return the body as a JSON object, whose fields have not been checked yet."""
        if self._given is None:
            self._given = await self._on_body(lambda: json_object(self.body))
        return self._given

    async def read(
        self,
        translate: Callable[["Call", dict[str, Any], ServedModel], T],
        *,
        slow: bool = False,
        lane: Kind = "read",
    ) -> T:
        """Parse the body, and return what a dialect's `translate` makes of it.

        A large body is translated off the event loop, so that it holds up no other call's stream.
        So is any body if `slow` is true, which is for routes that render a chat template. `lane`
        chooses the thread pool for a large body: see `lanes.Kind`.
        """
        model = await self.service.model()
        given = await self.given()
        await model.refresh_adapters(adapter_names_in(given))
        return await self._on_body(lambda: translate(self, dict(given), model), slow, lane)

    def checked(
        self,
        body: type[B],
        given: dict[str, Any],
        adapters: Container[str],
        *,
        off_at_zero: bool = False,
    ) -> B:
        """Validate the JSON object `given` as a `body`, and raise RequestError if it is invalid.

        `checked_body` has the rules. The client's names for fields are saved for error messages.
        """
        return checked_body(
            body,
            given,
            ignored=self.service.settings.ignore_fields,
            adapters=adapters,
            sent_as=self.field_names,
            off_at_zero=off_at_zero,
        )

    async def start(self, requests: Sequence[Request]) -> AsyncIterator[list[Output]]:
        """Submit the requests, and return an iterator over their outputs.

        This returns only once they have been accepted, so that a refusal comes before any 200.
        """
        model = await self.service.model()
        await self._admit_internals(requests, model.info.config)
        requests = await model.with_grammars(requests)
        # A client may choose its call's id and reuse it, so that id alone cannot name a group.
        group_id = f"{self.id}.{secrets.token_hex(6)}"
        requests = [replace(one, group_id=group_id, key_id=self.key.id) for one in requests]
        self.positions = {request.id: n for n, request in enumerate(requests)}
        self.model = model.name_for(requests[0])
        self.usage.prompt_tokens = sum(len(request.prompt) for request in requests)
        batches = self.service.engine_client.run(requests)
        self.cleanup.push_async_callback(batches.aclose)
        self.usage.submitted_at = time.monotonic()
        first = self._received(await anext(batches))
        self.usage.accepted = True

        async def outputs() -> AsyncIterator[list[Output]]:
            if first:
                yield first
            async for batch in batches:
                if batch:
                    yield self._received(batch)

        return outputs()

    async def finish(self, requests: Sequence[Request]) -> list[Output]:
        """Run the requests to their end, and return one merged output for each choice.

        The outputs are ordered by request, and then by choice.
        """
        outputs = [output async for batch in await self.start(requests) for output in batch]
        merged = merge_outputs(outputs)
        return sorted(merged, key=lambda one: (self.positions[one.request_id], one.index))

    async def write(self, render: Callable[[], T], tokens: int) -> T:
        """Return `render()`, which runs off the event loop unless the reply has few `tokens`."""
        if tokens <= _TRIVIAL_TOKENS:
            return render()
        return await self.service.lanes.run(render, "write", tokens * _REPLY_BYTES_PER_TOKEN)

    async def _admit_internals(self, requests: Sequence[Request], config: ModelConfig) -> None:
        """Refuse forbidden or oversized internals, and make a large reply wait for its turn.

        Every route submits its requests through `start`, so no other place checks the setting.
        """
        name = next(filter(None, map(internal_field, requests)), None)
        if name and not self.has_internals:
            raise HttpError(403, f"{name}: {INTERNALS_REFUSED}", "internals_off", name)
        if refusal := size_refusal(requests, config):
            raise refusal
        numbers = sum(returned_numbers(request, config) for request in requests)
        if requests[0].return_logits or numbers > _MOST_NUMBERS_WITHOUT_A_TURN:
            await self.cleanup.enter_async_context(self.service.large_replies)

    async def _on_body(self, work: Callable[[], T], slow: bool = False, lane: Kind = "read") -> T:
        if len(self.body) <= _TRIVIAL_BODY_BYTES and not slow:
            return work()
        return await self.service.lanes.run(work, lane, len(self.body))

    def _received(self, outputs: list[Output]) -> list[Output]:
        """Add the outputs to the call's usage, and raise if one of them reports an error."""
        for output in outputs:
            if output.error_field:
                raise RequestError(output.error_field, output.error or "")
            if output.finish_reason == "error":
                raise GenerationError(output.error or "generation failed")
            self.usage.add(output)
        return outputs
