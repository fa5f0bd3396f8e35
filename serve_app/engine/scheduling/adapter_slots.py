"""Assigns LoRA adapters to the model runner's slots, and evicts the least recently used."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.model_info import AdapterInfo

Fetch = Callable[[AdapterInfo], AdapterWeights]
"""Reads an adapter's weights. It may be slow, and is called on background threads."""
Load = Callable[[int], None]
"""Copies a staged adapter into the given slot. It is quick enough for the engine's thread."""


class AdapterSlots:
    """Tracks which adapter is in each slot and how many requests use it, and fetches the others.

    Before each step there is a "round": the waiting requests call `claim`, oldest first, and then
    `end_round` is called.
    """

    def __init__(self, slots: int, fetch: Fetch, stage: Callable[[AdapterWeights], Load]) -> None:
        self._slots = slots
        self._fetch = fetch
        self._stage = stage
        self._threads = ThreadPoolExecutor(max(min(slots, 4), 1), "gptj-adapter")
        self.loaded: OrderedDict[AdapterInfo, int] = OrderedDict()
        """Maps each loaded adapter to its slot, least recently claimed first."""
        self.fetching: dict[AdapterInfo, Future[Load]] = {}
        self._users: Counter[AdapterInfo] = Counter()
        self._fresh: set[AdapterInfo] = set()
        """The adapters loaded in this round, which are not chosen for draining."""
        self._draining: AdapterInfo | None = None
        """A loaded adapter that takes no new requests this round, so that its slot comes free."""

    def claim(self, adapter: AdapterInfo) -> int | None:
        """Return the adapter's slot, and keep the adapter there until `release` is called.

        Returns None if the adapter is still being fetched, has no slot yet, or is about to be
        evicted. The caller then tries again in the next round.
        """
        if adapter == self._draining or not (adapter in self.loaded or self._try_to_load(adapter)):
            return None
        self._users[adapter] += 1
        self.loaded.move_to_end(adapter)
        return self.loaded[adapter]

    def release(self, adapter: AdapterInfo) -> None:
        self._users[adapter] -= 1
        if not self._users[adapter]:
            del self._users[adapter]

    def failure(self, adapter: AdapterInfo) -> BaseException | None:
        """Return the error of the adapter's fetch, if that has failed."""
        coming = self.fetching.get(adapter)
        return coming.exception() if coming and coming.done() else None

    def end_round(self, wanted: Collection[AdapterInfo | None]) -> None:
        """End a round of claims, and cancel the fetches of adapters that are no longer `wanted`."""
        self._fresh = set()
        self._draining = None
        for unwanted in [adapter for adapter in self.fetching if adapter not in wanted]:
            self.fetching.pop(unwanted).cancel()

    def _try_to_load(self, adapter: AdapterInfo) -> bool:
        """Move an adapter towards being loaded, and return whether it now is.

        The first call starts the fetch. Once that is done, the adapter takes a free slot or evicts
        an unused adapter. If all are in use, one stops taking new requests, so that its slot comes
        free.
        """
        if adapter not in self.fetching and len(self.fetching) < self._slots:
            self.fetching[adapter] = self._threads.submit(lambda: self._stage(self._fetch(adapter)))
        coming = self.fetching.get(adapter)
        if not (coming and coming.done()) or coming.exception():
            return False
        slot = len(self.loaded)
        if slot == self._slots:
            if (idle := next((one for one in self.loaded if one not in self._users), None)) is None:
                # Drain one adapter, or a few busy adapters could keep every slot for ever.
                older = (one for one in self.loaded if one not in self._fresh)
                self._draining = self._draining or next(older, None)
                return False
            slot = self.loaded.pop(idle)
        load = self.fetching.pop(adapter).result()
        load(slot)
        self.loaded[adapter] = slot
        self._fresh.add(adapter)
        return True
