"""How API keys share a limited number of places."""

from collections import Counter


class Shares:
    """One key may fill all the places while it is alone, and yet never shuts another out.

    A key with less than an equal share gets in even when they are full, up to twice the limit.
    A key that holds nothing always gets one call in, or a large one could never succeed.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: Counter[str] = Counter()

    def has_room(self, key_id: str, wanted: int, limit: int) -> bool:
        if self.total + wanted <= limit or key_id not in self._held:
            return True
        keys = len(self._held)
        within_share = self._held[key_id] + wanted <= max(limit // keys, 1)
        return within_share and self.total + wanted <= 2 * limit

    def take(self, key_id: str, count: int) -> None:
        self._held[key_id] += count
        self.total += count

    def give_back(self, key_id: str, count: int) -> None:
        self.take(key_id, -count)
        if not self._held[key_id]:
            del self._held[key_id]
