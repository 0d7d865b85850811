"""The one rule for compiling something better than what is at hand: once that would have paid.

Seconds are a backend's estimates, never a clock's, so every run and every rank decides alike.
"""

from collections import deque
from collections.abc import Hashable

from deferfuse.cache.memory import RecentlyUsed

# What is common need not wait for the last half second of its savings.
BRIEF_SECONDS = 0.5
# What has come seldom is not expected to go on coming, however much it has cost.
_FEWEST_USES, RECENT = 16, 128

_Use = tuple[int, int]  # its number among the launches that were counted here, and among all


class Savings:
    """What executables would have saved. One is common if its uses lie `within` so many."""

    def __init__(self, within: int) -> None:
        self._within, self._launches = within, 0
        self._totals: RecentlyUsed[Hashable, tuple[deque[_Use], float]] = RecentlyUsed(RECENT)

    def have_paid(
        self, executable: Hashable, saving: float, compiling: float, among_all: int = 0
    ) -> bool:
        """Count a launch that it would make `saving` seconds shorter."""
        uses, saved = self._totals.get(executable) or (deque(maxlen=_FEWEST_USES), 0.0)
        self._launches += 1
        uses.append((self._launches, among_all or self._launches))
        self._totals.put(executable, (uses, saved := saved + saving))
        if len(uses) < _FEWEST_USES or self._launches - uses[0][0] >= RECENT:
            return False
        return saved >= compiling - BRIEF_SECONDS * (uses[-1][1] - uses[0][1] < self._within)
