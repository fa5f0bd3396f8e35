"""Which adapter has which slot. Others are fetched meanwhile, and replace the longest unused."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.model_info import AdapterInfo

Fetch = Callable[[AdapterInfo], AdapterWeights]
"""May take long, and is called on other threads."""
Load = Callable[[int], None]
"""Puts a fetched adapter in a slot, at little cost to the engine's thread."""


class AdapterSlots:
    """The model runner's places for adapters, and who is using each.

    Waiting requests `claim` in rounds, oldest first, and each round ends with `settle`.
    """

    def __init__(self, slots: int, fetch: Fetch, stage: Callable[[AdapterWeights], Load]) -> None:
        self._slots = slots
        self._fetch = fetch
        self._stage = stage
        self._threads = ThreadPoolExecutor(max(min(slots, 4), 1), "gptj-adapter")
        self.loaded: OrderedDict[AdapterInfo, int] = OrderedDict()
        self.fetching: dict[AdapterInfo, Future[Load]] = {}
        self._users: Counter[AdapterInfo] = Counter()
        self._fresh: set[AdapterInfo] = set()
        self._draining: AdapterInfo | None = None

    def claim(self, adapter: AdapterInfo) -> int | None:
        """Its slot, which is then its own until `release`; or None, to ask again next round."""
        if adapter == self._draining or not (adapter in self.loaded or self._bring(adapter)):
            return None
        self._users[adapter] += 1
        self.loaded.move_to_end(adapter)
        return self.loaded[adapter]

    def release(self, adapter: AdapterInfo) -> None:
        self._users[adapter] -= 1
        if not self._users[adapter]:
            del self._users[adapter]

    def failure(self, adapter: AdapterInfo) -> BaseException | None:
        coming = self.fetching.get(adapter)
        return coming.exception() if coming and coming.done() else None

    def settle(self, wanted: Collection[AdapterInfo | None]) -> None:
        self._fresh = set()
        self._draining = None
        for unwanted in [adapter for adapter in self.fetching if adapter not in wanted]:
            self.fetching.pop(unwanted).cancel()

    def _bring(self, adapter: AdapterInfo) -> bool:
        if adapter not in self.fetching and len(self.fetching) < self._slots:
            self.fetching[adapter] = self._threads.submit(lambda: self._stage(self._fetch(adapter)))
        coming = self.fetching.get(adapter)
        if not (coming and coming.done()) or coming.exception():
            return False
        slot = len(self.loaded)
        if slot == self._slots:
            if (idle := next((one for one in self.loaded if one not in self._users), None)) is None:
                # Later requests for one of them must wait, or a busy few could keep their slots.
                older = (one for one in self.loaded if one not in self._fresh)
                self._draining = self._draining or next(older, None)
                return False
            slot = self.loaded.pop(idle)
        load = self.fetching.pop(adapter).result()
        load(slot)
        self.loaded[adapter] = slot
        self._fresh.add(adapter)
        return True
