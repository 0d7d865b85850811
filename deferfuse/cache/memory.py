"""A bounded table for the process's own memory."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


class RecentlyUsed(Generic[Key, Entry]):
    """Evicts the least recently used entries beyond a total cost. The caller holds any lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.cost = 0
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self._costs: dict[Key, int] = {}
        # Entries under other names, for a look-up that costs one call. Adding or evicting an entry
        # empties it, so that what is in use is soon seen to be.
        self.shortcuts: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Entry | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry

    def put(self, key: Key, entry: Entry, cost: int = 1) -> None:
        """Add an entry. The newest one stays even if it is over the limit by itself."""
        self.shortcuts.clear()
        self.cost += cost - self._costs.get(key, 0)
        self._costs[key] = cost
        self._entries[key] = entry
        self._entries.move_to_end(key)
        while self.cost > self.limit and len(self._entries) > 1:
            self.evict(1)

    def evict(self, count: int) -> None:
        self.shortcuts.clear()
        for _ in range(count):
            oldest = self._entries.popitem(last=False)[0]
            self.cost -= self._costs.pop(oldest)

    def clear(self) -> None:
        self._entries.clear()
        self._costs.clear()
        self.shortcuts.clear()
        self.cost = 0
