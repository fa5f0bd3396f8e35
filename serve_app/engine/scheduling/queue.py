"""The order in which requests may claim running slots and blocks, fair between calls."""

from collections.abc import Iterator
from itertools import chain, groupby, islice, zip_longest

from serve_app.engine.request_state import RequestState


class RequestQueue:
    """Every call's first request comes before any call's second, and then the calls take turns.

    Within each of those two groups `priority` decides, and then age. The oldest call leads whatever
    its priority, so nothing starves. A call counts as new each time that its first request ends.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: dict[str, dict[str, RequestState]] = {}
        self._front: list[RequestState] | None = None

    def add(self, state: RequestState) -> None:
        request = state.request
        self._calls.setdefault(request.call or request.id, {})[request.id] = state
        self._front = None

    def remove(self, state: RequestState) -> None:
        request = state.request
        name = request.call or request.id
        members = self._calls[name]
        if next(iter(members)) == request.id:
            del self._calls[name]
        del members[request.id]
        if members:
            self._calls[name] = members
        self._front = None

    def front(self) -> list[RequestState]:
        """The first `most` of them, so that a long queue costs a step nothing."""
        if self._front is None:
            self._front = list(islice(self._in_order(), self._most))
        return self._front

    def _in_order(self) -> Iterator[RequestState]:
        calls = [iter(members.values()) for members in self._calls.values()]
        firsts = {next(rest): rest for rest in calls}
        yield from islice(firsts, 1)
        yield from sorted(islice(firsts, 1, None), key=_priority)
        for _, equals in groupby(sorted(firsts, key=_priority), _priority):
            yield from filter(
                None, chain.from_iterable(zip_longest(*map(firsts.__getitem__, equals)))
            )


def _priority(state: RequestState) -> int:
    return state.options.priority
