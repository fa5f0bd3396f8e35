"""The order in which requests may claim running slots and blocks, fair between calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, groupby, islice, zip_longest

from serve_app.engine.request_state import RequestState


@dataclass
class _Call:
    """The unfinished requests that came in one HTTP call."""

    name: str
    key_id: str
    priority: int
    arrival: int
    requests: dict[str, RequestState] = field(default_factory=dict)

    @property
    def first(self) -> RequestState:
        return next(iter(self.requests.values()))


class RequestQueue:
    """Every call's first request comes before any call's second, and then the calls take turns.

    A call joins at the back, and does so again each time that its first request ends. That gives
    each API key its places, and `priority` decides only which of the key's own calls holds which.
    The key's oldest call holds its first place, so nothing starves.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: dict[str, _Call] = {}
        """In the order of their places."""
        self._arrivals = count()
        self._front: list[RequestState] | None = None

    def add(self, state: RequestState) -> None:
        request = state.request
        name = request.call or request.id
        if name not in self._calls:
            priority = request.options.priority
            self._calls[name] = _Call(name, request.key_id, priority, next(self._arrivals))
        self._calls[name].requests[request.id] = state
        self._front = None

    def remove(self, state: RequestState) -> None:
        call = self._calls[state.request.call or state.request.id]
        if call.first is state:
            del self._calls[call.name]
            call.arrival = next(self._arrivals)
        del call.requests[state.request.id]
        if call.requests:
            self._calls[call.name] = call
        self._front = None

    def front(self) -> list[RequestState]:
        """The first `most` of them, so that a long queue costs a step nothing."""
        if self._front is None:
            self._front = list(islice(self._in_order(), self._most))
        return self._front

    def _in_order(self) -> Iterator[RequestState]:
        calls = list(self._calls.values())
        if not any(call.priority for call in calls):
            return chain((call.first for call in calls), _others_in_turn(calls))
        calls_of_key = defaultdict(list)
        for call in calls:
            calls_of_key[call.key_id].append(call)
        # The new order is kept. Otherwise one urgent call after another could borrow the same
        # early place, and so pass other keys' calls for ever.
        holders = {key: iter(_oldest_then_urgent(own)) for key, own in calls_of_key.items()}
        calls = [next(holders[call.key_id]) for call in calls]
        self._calls = {call.name: call for call in calls}
        others = {key: _others_by_priority(own) for key, own in calls_of_key.items()}
        later = (next(others[place.request.key_id]) for place in _others_in_turn(calls))
        return chain((call.first for call in calls), later)


def _oldest_then_urgent(calls: list[_Call]) -> list[_Call]:
    oldest, *others = sorted(calls, key=lambda call: call.arrival)
    return [oldest, *sorted(others, key=_priority)]


def _others_by_priority(calls: list[_Call]) -> Iterator[RequestState]:
    for _, equals in groupby(sorted(calls, key=_priority), _priority):
        yield from _others_in_turn(equals)


def _others_in_turn(calls: Iterable[_Call]) -> Iterator[RequestState]:
    """Each call's second request, then each one's third, and so on."""
    others = [islice(call.requests.values(), 1, None) for call in calls if len(call.requests) > 1]
    yield from filter(None, chain.from_iterable(zip_longest(*others)))


def _priority(call: _Call) -> int:
    return call.priority
