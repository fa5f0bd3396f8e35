"""One HTTP request: reading its body, running its prompts, and the counts for its log line."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Container, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import quote

from serve_app.api.activity import CallRecord
from serve_app.api.adapters import adapter_names_in
from serve_app.api.bodies import B, json_object
from serve_app.api.dialect import Dialect
from serve_app.api.keys import NO_KEY, Key
from serve_app.api.lanes import Kind
from serve_app.api.served_model import ServedModel
from serve_app.api.service import Service
from serve_app.errors import GenerationError, RequestError
from serve_app.protocol.fields.neutral import EMPTY
from serve_app.protocol.fields.translate import in_our_fields
from serve_app.protocol.messages import Output, Request, merge_outputs
from serve_app.settings.declared import misspelt

T = TypeVar("T")

SCOPE_KEY = "gptj.call"
HUNG_UP = 499
_TRIVIAL_BODY_BYTES = 2048
_TRIVIAL_TOKENS = 64
_REPLY_BYTES_A_TOKEN = 16
_IGNORING_HINT = ". If it does not matter, the server's operator can list it in ignore_fields"
_MOST_IGNORED = 100


@dataclass
class Call:
    """What the middleware and a route share about one HTTP request."""

    service: Service
    id: str
    dialect: Dialect
    route: str = "other"
    """The route's path as it was declared, which holds nothing that a client chose."""
    key: Key = NO_KEY
    model: str = ""
    """The served name of the model or adapter that ran, never a name that only the client gave."""
    field_names: dict[str, str] = field(default_factory=dict)
    """The dialect's own names for the engine's fields."""
    body: bytearray = field(default_factory=bytearray)
    status: int | None = None
    """What was sent, unless a hang-up or a later failure has replaced it."""
    complete: bool = False
    refused_field: str | None = None
    requests: list[Request] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    started: float = field(default_factory=time.monotonic)
    _given: dict[str, Any] | None = None
    _submitted: float = 0.0
    _accepted: bool = False
    _first_token: float = math.inf
    new_tokens: int = 0
    _cached: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(http: Mapping[str, Any]) -> "Call":
        """Given a request, or its scope."""
        call: Call = http[SCOPE_KEY]
        return call

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    async def given(self) -> dict[str, Any]:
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
        So is any body if `slow` is true, which is for routes that render a chat template.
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
        """`given` as a `body`. An unknown field must be empty, or be in `ignore_fields`.

        With `off_at_zero`, 0 and false count as empty too.
        """
        fields, ignored = body.model_fields, self.service.settings.ignore_fields
        given = {name: given[name] for name in given if name in fields or name not in ignored}
        if body.runs_model and not given.keys() <= fields.keys():
            given = self._in_own_fields(body, given, adapters)
        unknown = [name for name in given if name not in fields]
        if len(unknown) > _MOST_IGNORED or any(misspelt(name[:60], fields) for name in unknown):
            body.refuse_unknown(unknown, fields)
        empty = (*EMPTY, 0) if off_at_zero else EMPTY
        try:
            body.refuse_unknown([name for name in unknown if given[name] not in empty], fields)
        except RequestError as error:
            raise RequestError(error.field, error.problem + _IGNORING_HINT) from None
        return body.of({name: value for name, value in given.items() if name in fields})

    def _in_own_fields(
        self, body: type[B], given: dict[str, Any], adapters: Container[str]
    ) -> dict[str, Any]:
        given = {n: value for n, value in given.items() if (n, value) not in body.fixed.items()}
        # Where `model` is no field, it changes the result only if it names an adapter.
        model = None if "model" in body.model_fields else given.pop("model", None)
        is_adapter = isinstance(model, str) and model in adapters
        if is_adapter and given.setdefault("adapter", model) != model:
            raise RequestError("adapter", "must not differ from the adapter that model names")
        return in_our_fields(given, body.model_fields, body.own_names, self.field_names)

    async def _on_body(self, work: Callable[[], T], slow: bool = False, lane: Kind = "read") -> T:
        if len(self.body) <= _TRIVIAL_BODY_BYTES and not slow:
            return work()
        return await self.service.lanes.run(work, lane, len(self.body))

    async def write(self, render: Callable[[], T], tokens: int) -> T:
        """Format a reply that describes this many tokens, off the event loop unless it is tiny."""
        if tokens <= _TRIVIAL_TOKENS:
            return render()
        return await self.service.lanes.run(render, "write", tokens * _REPLY_BYTES_A_TOKEN)

    async def start(self, requests: Sequence[Request]) -> AsyncIterator[list[Output]]:
        """Submit the requests, and return an iterator over their outputs.

        This returns only once they have been accepted, so that a refusal comes before any 200.
        """
        model = await self.service.model()
        requests = await model.with_grammars(requests)
        # A client may choose its call's id and reuse it, so that id alone cannot name a group.
        group_id = f"{self.id}.{secrets.token_hex(6)}"
        self.requests = [replace(one, group_id=group_id, key_id=self.key.id) for one in requests]
        self.places = {request.id: n for n, request in enumerate(requests)}
        self.model = model.name_for(requests[0])
        batches = self.service.engine_client.run(self.requests)
        self.cleanup.push_async_callback(batches.aclose)
        self._submitted = time.monotonic()
        first = self._count(await anext(batches))
        self._accepted = True

        async def outputs() -> AsyncIterator[list[Output]]:
            if first:
                yield first
            async for batch in batches:
                if batch:
                    yield self._count(batch)

        return outputs()

    async def finish(self, requests: Sequence[Request]) -> list[Output]:
        """One whole output for each choice, ordered by request and then by choice."""
        outputs = [output async for batch in await self.start(requests) for output in batch]
        return sorted(merge_outputs(outputs), key=lambda e: (self.places[e.request_id], e.index))

    def record(self) -> CallRecord:
        has_token = self._first_token < math.inf
        return CallRecord(
            ended=time.time(),
            route=self.route,
            status=self.status or HUNG_UP,
            model=self.model,
            key=self.key.name,
            prompt_tokens=self.prompt_tokens if self._accepted else 0,
            cached_tokens=self.cached_tokens,
            new_tokens=self.new_tokens,
            first_token_seconds=self._first_token - self.started if has_token else None,
            seconds=time.monotonic() - self.started,
        )

    def summary(self) -> str:
        now = time.monotonic()
        words = [f"field={quote(self.refused_field[:100])}"] if self.refused_field else []
        if self.requests:
            words += [
                f"prompt_tokens={self.prompt_tokens}",
                f"cached_tokens={self.cached_tokens}",
                f"new_tokens={self.new_tokens}",
            ]
        if self._first_token < math.inf:
            words.append(f"first_token_ms={(self._first_token - self.started) * 1000:.0f}")
        words.append(f"total_ms={(now - self.started) * 1000:.0f}")
        if self.key.name:
            words.append(f"key={self.key.name}")
        if self.model:
            words.append(f"model={quote(self.model, errors='replace')}")
        return " ".join(words)

    def _count(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.error_field:
                raise RequestError(output.error_field, output.error or "")
            if output.finish_reason == "error":
                raise GenerationError(output.error or "generation failed")
            if output.token_ids:
                self._first_token = min(self._first_token, time.monotonic())
            if output.first_token_seconds is not None:
                # Unless it streams, a request's first token arrives here with its last.
                self._first_token = min(
                    self._first_token, self._submitted + output.first_token_seconds
                )
            self.new_tokens += len(output.token_ids)
            if output.cached_tokens:
                self._cached[output.request_id] = output.cached_tokens
        return outputs
