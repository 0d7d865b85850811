"""The bounds that one varying length is padded to."""

from collections import Counter

# A loop that appends to its state passes through every length, and each bound is a compile.
_GROWING_BOUND = 128
# This many launches that are mostly padding pay for a compile at a tighter bound.
_WASTEFUL_LAUNCHES = 24


def _power_of_two(size: int) -> int:
    """Small sizes are more often batches than sequences, and there padding costs most."""
    return 8 if size <= 6 else max(32, 1 << (size - 1).bit_length())


class Ladder:
    """Programs that pass padded values to each other share one, and so agree on their shapes."""

    def __init__(self, *rungs: int, declared: bool = False) -> None:
        self.declared = declared
        self._rungs = set(rungs)
        self._lowest = 0
        self._wasted: Counter[int] = Counter()

    @classmethod
    def around(cls, size: int) -> "Ladder":
        """One whose first rung also serves sizes that are somewhat larger."""
        return cls(_power_of_two(max(2 * size, 8)))

    def expect_growth(self) -> None:
        self._lowest = _GROWING_BOUND

    def bound_for(self, size: int) -> int:
        natural = max(_power_of_two(size), self._lowest)
        fitting = min((rung for rung in self._rungs if rung >= max(size, self._lowest)), default=0)
        if fitting and (self.declared or fitting <= 4 * natural):
            return fitting
        self._rungs.add(natural)
        return natural

    def note_costly_launch(self, size: int, bound: int) -> None:
        natural = _power_of_two(size)
        if natural < bound and not self.declared and not self._lowest:
            self._wasted[natural] += 1
            if self._wasted[natural] >= _WASTEFUL_LAUNCHES:
                self._rungs.add(natural)
