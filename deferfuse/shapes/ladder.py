"""The bounds that one varying length is padded to."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

# A loop that appends to its state passes through every length, and each bound is a compile.
_GROWING_BOUND = 128
# Bounds are tightened only after this many costly sizes, so that compiling comes to an end.
_FIRST_REVIEW, _REVIEW_GROWTH, _MOST_REVIEWED = 16, 2, 256
# However long a job is, a tighter bound must save this share of the work.
_LEAST_SAVING = 1 / 48
# And it must have served this many sizes.
_LEAST_USES = 3


class Cost(NamedTuple):
    """A program's estimated seconds."""

    of_each_element: float  # that its varying length has
    of_compiling: float


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _natural(size: int) -> int:
    """Small sizes are more often batches than sequences, and there padding costs most."""
    return 8 if size <= 6 else max(32, _power_of_two(size))


def tight(size: int) -> int:
    step = max(8, _power_of_two(size) // 16)
    return -(-size // step) * step


class Ladder:
    """Programs that pass padded values to each other share one, and so agree on their shapes."""

    def __init__(self, *rungs: int, declared: bool = False) -> None:
        self.declared = declared
        self._rungs = set(rungs)
        self.tightened: list[int] = []  # the rungs that reviews have added
        self._lowest = 0
        self._costly: deque[int] = deque(maxlen=_MOST_REVIEWED)
        self._costs: dict[Hashable, Cost] = {}  # of each program that is padded by it
        self._count, self._next_review = 0, _FIRST_REVIEW

    @classmethod
    def around(cls, size: int, room: float) -> "Ladder":
        """One whose first rung also serves sizes that are somewhat larger."""
        return cls(_natural(max(int(room * size), 8)))

    def expect_growth(self) -> None:
        self._lowest = _GROWING_BOUND

    def bound_for(self, size: int) -> int:
        natural = max(_natural(size), self._lowest)
        fitting = min((rung for rung in self._rungs if rung >= max(size, self._lowest)), default=0)
        if fitting and (self.declared or fitting <= 4 * natural):
            return fitting
        self._rungs.add(natural)
        return natural

    def note_costly_launch(self, size: int, program: Hashable, cost: Cost) -> None:
        self._costs[program] = cost
        # The programs of one step have the same size, and count once.
        if self.declared or self._lowest or (self._costly and self._costly[-1] == size):
            return
        self._costly.append(size)
        self._count += 1
        if self._count >= self._next_review:
            self._next_review = self._count * _REVIEW_GROWTH
            while self._tighten():
                pass

    def _tighten(self) -> bool:
        """Add the rung that would have saved the most, if that would have paid for its compiles."""
        bounds = [(size, self.bound_for(size)) for size in self._costly]
        savings = {
            rung: [bound - rung for size, bound in bounds if size <= rung < bound]
            for rung in set(map(tight, self._costly))
        }
        used = [rung for rung, each in savings.items() if len(each) >= _LEAST_USES]
        saving, rung = max(((sum(savings[rung]), rung) for rung in used), default=(0, 0))
        cost = Cost(*map(sum, zip(*self._costs.values(), strict=True)))
        seconds = saving * cost.of_each_element * self._count / len(bounds)
        is_enough = saving >= _LEAST_SAVING * sum(bound for _, bound in bounds)
        if pays := is_enough and seconds >= cost.of_compiling:
            self._rungs.add(rung)
            self.tightened.append(rung)
        return pays


class FixedLadder(Ladder):
    """Powers of two, for lengths of any meaning. It learns nothing, so all may share it."""

    def bound_for(self, size: int) -> int:
        return max(8, _power_of_two(size))

    def expect_growth(self) -> None:
        pass

    def note_costly_launch(self, size: int, program: Hashable, cost: Cost) -> None:
        pass


FIXED = FixedLadder()
