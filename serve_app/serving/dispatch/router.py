"""Routes a prompt to the replica that has its prefix or adapter cached, unless that one is busy."""

import hashlib
import zlib
from collections.abc import Mapping

from cachetools import LRUCache

from serve_app.protocol.messages import Request

_STRIDE = 64
"""A shared prefix shorter than this many tokens saves too little to steer by."""
_REMEMBERED = 32768
_SPARE_REQUESTS = 4
_SPARE_SHARE = 0.25


class Router:
    """Picks a replica for each request, from those that have room."""

    def __init__(self, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        self._homes: LRUCache[int, str] = LRUCache(_REMEMBERED)
        """Maps each routing key to the replica that last got it."""

    def choose(self, request: Request, loads: Mapping[str, int]) -> str:
        """Return a replica's name. `loads` maps each candidate to its requests in flight."""
        chosen = min(loads, key=loads.__getitem__)
        keys = _keys(request, self._by_prefix)
        if not keys:
            return chosen
        homes = (self._homes.get(key) for key in reversed(keys))
        # Ingresses share no state, so rendezvous hashing makes them agree on a new prefix's home.
        home = next((name for name in homes if name in loads), None) or max(
            loads, key=lambda name: hashlib.blake2b(f"{keys[0]} {name}".encode()).digest()
        )
        if loads[home] <= loads[chosen] * (1 + _SPARE_SHARE) + _SPARE_REQUESTS:
            chosen = home
        for key in keys:
            self._homes[key] = chosen
        return chosen


def _keys(request: Request, by_prefix: bool) -> list[int]:
    """Return the routing keys of a request: its adapter's, then those of ever longer prefixes.

    A hash collision costs only a cache miss. API keys share adapters, but each has a prefix cache
    of its own.
    """
    key = zlib.crc32(ascii((request.key_id, request.options.soft_prompt)).encode())
    keys = []
    if request.adapter:
        keys.append(int(request.adapter.version[:15], 16))
        key ^= keys[0]
    if not by_prefix:
        return keys
    for end in range(_STRIDE, len(request.prompt) + 1, _STRIDE):
        key = hash((key, request.prompt[end - _STRIDE : end]))
        keys.append(key)
    return keys
