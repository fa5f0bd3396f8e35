"""The order in which requests may claim running slots and blocks, fair between calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, groupby, islice, zip_longest

from serve_app.engine.request_state import RequestState


@dataclass
class _Group:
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
    """All of an engine's unfinished requests, running or not, in order of precedence.

    Every call's first request comes before any call's second, and then the calls take turns.

    A call joins at the back, and does so again each time that its first request ends. That gives
    each API key its places, and `priority` decides only which of the key's own calls holds which.
    The key's oldest call holds its first place, so nothing starves.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._groups: dict[str, _Group] = {}
        """In the order of their places."""
        self._arrivals = count()
        self._front: list[RequestState] | None = None

    def add(self, state: RequestState) -> None:
        request = state.request
        name = request.group_id or request.id
        if name not in self._groups:
            priority = request.options.priority
            self._groups[name] = _Group(name, request.key_id, priority, next(self._arrivals))
        self._groups[name].requests[request.id] = state
        self._front = None

    def remove(self, state: RequestState) -> None:
        group = self._groups[state.request.group_id or state.request.id]
        if group.first is state:
            del self._groups[group.name]
            group.arrival = next(self._arrivals)
        del group.requests[state.request.id]
        if group.requests:
            self._groups[group.name] = group
        self._front = None

    def front(self) -> list[RequestState]:
        """The first `most` of them, so that a long queue costs a step nothing."""
        if self._front is None:
            self._front = list(islice(self._in_order(), self._most))
        return self._front

    def _in_order(self) -> Iterator[RequestState]:
        groups = list(self._groups.values())
        if not any(group.priority for group in groups):
            return chain((group.first for group in groups), _others_in_turn(groups))
        groups_of_key = defaultdict(list)
        for group in groups:
            groups_of_key[group.key_id].append(group)
        # The new order is kept. Otherwise one urgent call after another could borrow the same
        # early place, and so pass other keys' calls for ever.
        holders = {key: iter(_oldest_then_urgent(own)) for key, own in groups_of_key.items()}
        groups = [next(holders[group.key_id]) for group in groups]
        self._groups = {group.name: group for group in groups}
        others = {key: _others_by_priority(own) for key, own in groups_of_key.items()}
        later = (next(others[place.request.key_id]) for place in _others_in_turn(groups))
        return chain((group.first for group in groups), later)


def _oldest_then_urgent(groups: list[_Group]) -> list[_Group]:
    oldest, *others = sorted(groups, key=lambda group: group.arrival)
    return [oldest, *sorted(others, key=_priority)]


def _others_by_priority(groups: list[_Group]) -> Iterator[RequestState]:
    for _, equals in groupby(sorted(groups, key=_priority), _priority):
        yield from _others_in_turn(equals)


def _others_in_turn(groups: Iterable[_Group]) -> Iterator[RequestState]:
    """Each call's second request, then each one's third, and so on."""
    others = [
        islice(group.requests.values(), 1, None) for group in groups if len(group.requests) > 1
    ]
    yield from filter(None, chain.from_iterable(zip_longest(*others)))


def _priority(group: _Group) -> int:
    return group.priority
