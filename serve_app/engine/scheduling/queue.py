"""The order in which requests get batch slots and KV blocks, fair between API keys and calls.

A "call" is one HTTP request or `LLM` call, which has one engine request for each prompt.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

from serve_app.engine.request_state import RequestState


@dataclass
class _Group:
    """The unfinished requests of one call."""

    priority: int
    requests: dict[str, RequestState] = field(default_factory=dict)

    @property
    def first(self) -> RequestState:
        return next(iter(self.requests.values()))


class RequestQueue:
    """All of an engine's unfinished requests, running or not, in order of precedence.

    API keys take turns: every key's first request comes before any key's second. Within a key,
    calls take turns in the same way. The call at the front of the key's line comes first, and the
    others are sorted by `priority`.

    A key or a call joins at the back, and moves to the back again whenever its first request ends.
    So the request at the front stays there until it ends, and no request starves.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._keys: dict[str, dict[str, _Group]] = {}
        self._front: list[RequestState] | None = None

    def add(self, state: RequestState) -> None:
        request = state.request
        groups = self._keys.setdefault(request.key_id, {})
        group = groups.setdefault(request.group_id or request.id, _Group(request.options.priority))
        group.requests[request.id] = state
        self._front = None

    def remove(self, state: RequestState) -> None:
        request = state.request
        name = request.group_id or request.id
        groups = self._keys[request.key_id]
        group = groups[name]
        if next(iter(groups.values())).first is state:
            del self._keys[request.key_id]
        if group.first is state:
            del groups[name]
        del group.requests[request.id]
        if group.requests:
            groups[name] = group
        if groups:
            self._keys[request.key_id] = groups
        self._front = None

    def front(self) -> list[RequestState]:
        """Return the first requests in order, as many as the constructor's `most`.

        The list is cached until the queue changes, so that a long queue does not slow every step.
        """
        if self._front is None:
            orders = [_order_of_key(list(groups.values())) for groups in self._keys.values()]
            self._front = list(
                islice(orders[0] if len(orders) == 1 else _in_turn(orders), self._most)
            )
        return self._front


def _order_of_key(groups: list[_Group]) -> Iterator[RequestState]:
    """Yield one API key's requests in order: each call's first request, and then the others."""
    groups[1:] = sorted(groups[1:], key=_priority)
    yield from (group.first for group in groups)
    larger = (group for group in groups if len(group.requests) > 1)
    for _, equals in groupby(sorted(larger, key=_priority), _priority):
        yield from _in_turn(islice(group.requests.values(), 1, None) for group in equals)


def _in_turn(lines: Iterable[Iterator[RequestState]]) -> Iterator[RequestState]:
    """Yield the first request of each iterator, then the second of each, and so on."""
    turns = deque(lines)
    while turns:
        line = turns.popleft()
        if state := next(line, None):
            yield state
            turns.append(line)


def _priority(group: _Group) -> int:
    return group.priority
