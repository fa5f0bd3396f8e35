"""Every decision that an ingress makes between API keys.

There are three: whether a call is admitted, in what order the waiting calls are placed, and whether
a replica takes one more call. Each engine then orders the requests that reach it from all the
ingresses, in `engine/scheduling/queue.py`.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from serve_app.errors import OverloadedError
from serve_app.protocol.messages import Request
from serve_app.protocol.options import MAX_PROMPTS
from serve_app.protocol.request_group import RequestGroup
from serve_app.serving.dispatch.replica_client import ReplicaClient, count_down


def within_share(held: Mapping[str, int], key_id: str, wanted: int, limit: int) -> bool:
    """Return whether a key may take `wanted` more of `limit` places, given what each key holds.

    A key that is alone may fill all the places, and yet never shuts another out: a key with less
    than an equal share gets in even when the places are full, up to twice the limit. A key that
    holds nothing always gets in, or a large call could never succeed.
    """
    total = sum(held.values()) + wanted
    if total <= limit or key_id not in held:
        return True
    return held[key_id] + wanted <= max(limit // len(held), 1) and total <= 2 * limit


class Admission:
    """Counts the prompts that each key has in flight, and refuses a call past its key's share."""

    def __init__(self) -> None:
        self.prompts_in_flight = 0
        self._places: Counter[str] = Counter()

    @contextmanager
    def admit(self, requests: Sequence[Request], limit: int) -> Iterator[None]:
        """Hold places for one call's requests while they run, or raise OverloadedError."""
        key_id = requests[0].key_id
        # A call to embed or classify may have more inputs than MAX_PROMPTS, but no more tokens.
        places = min(len(requests), MAX_PROMPTS) if requests[0].pooling else len(requests)
        if not within_share(self._places, key_id, places, limit):
            raise OverloadedError(
                f"the server is full: {self.prompts_in_flight} prompts are in flight, "
                f"of at most {limit}"
            )
        self._places[key_id] += places
        self.prompts_in_flight += len(requests)
        try:
            yield
        finally:
            self.prompts_in_flight -= len(requests)
            count_down(self._places, key_id, places)


def in_placing_order(queue: Sequence[RequestGroup]) -> list[RequestGroup]:
    """Sort each key's waiting calls by `priority`, within the positions that the key already has.

    A priority therefore never moves a call ahead of another key's.
    """
    by_key: dict[str, deque[RequestGroup]] = defaultdict(deque)
    for group in sorted(queue, key=lambda group: group.first.options.priority):
        by_key[group.first.key_id].append(group)
    return [by_key[position.first.key_id].popleft() for position in queue]


def has_room(replica: ReplicaClient, group: RequestGroup) -> bool:
    """Return whether a replica should be sent another of this call's requests.

    A replica gets enough to keep its batch full. The rest wait for whichever replica is free first.
    """
    batch = replica.capacity.sequences
    if own := replica.groups[group]:
        return own < batch
    return within_share(replica.calls_by_key, group.first.key_id, 1, 2 * batch)
