"""Programs that differ only in their numbers, and which of those seen show a varying size."""

import weakref
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from deferfuse.cache.payoff import RECENT, Savings
from deferfuse.graph.program import Program
from deferfuse.shapes.forms import Role
from deferfuse.shapes.size_models import Model, Observation

_MOST_OBSERVATIONS, _MOST_MODELS = 32, 32
# Each of these is by whether the program is a lone op. A fixed model runs one op at many shapes, so
# a lone op needs more evidence than a region.
_SHAPES_TO_BOUND = {False: 3, True: 6}
# After this many shapes that no model served, whatever has differed is taken to vary.
_SHAPES_TO_BOUND_ALL = {False: 5, True: 96}


def _distinct_sizes(group: list[np.ndarray], is_size: np.ndarray) -> tuple[list[int], list[int]]:
    """How many values each varying size has had, and how many of those were not round.

    The sizes of a network's layers are mostly round, and those of its data are not.
    """
    table = np.stack(group)
    varying = table[:, (table != table[0]).any(0) & is_size]
    # Of sizes that are multiples of one, such as a batch of some length, the least stands for all.
    ordered = np.unique(varying, axis=1)[:, ::-1].T
    columns = {(each // np.gcd.reduce(each)).tobytes(): set(each) for each in ordered}.values()
    odd = [len([size for size in column if size % 8]) for column in columns]
    return [*map(len, columns)] or [0], odd or [0]


@dataclass
class Family:
    is_lone: bool
    seen: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=_MOST_OBSERVATIONS))
    models: deque[Model] = field(default_factory=lambda: deque(maxlen=_MOST_MODELS))
    # It is a loop that appends to its state, or leads up to one. Any size that changes varies.
    generates: bool = False
    latest: weakref.ref[Program] | None = None  # that no model served
    unserved: int = 0  # the shapes that no model served when they came
    _digests: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_OBSERVATIONS))

    def __post_init__(self) -> None:
        # Of exact executables. In Strict mode each layer runs an op at a size that soon changes.
        self.savings = Savings(0 if self.is_lone else RECENT)

    def is_new(self, numbers: np.ndarray) -> bool:
        return xxh3_64_intdigest(numbers.data) not in self._digests

    def add(self, numbers: np.ndarray) -> None:
        self.seen.append(numbers)
        self._digests.append(xxh3_64_intdigest(numbers.data))

    def _earlier(self, numbers: np.ndarray) -> list[np.ndarray]:
        return [each for each in reversed(self.seen) if not np.array_equal(each, numbers)]

    def evidence(self, observation: Observation, is_expected: bool = False) -> list[np.ndarray]:
        """These numbers, then earlier ones that show how they vary. Nothing if none do."""
        numbers, is_size = observation.numbers, observation.roles != Role.PLACE
        if self.generates and (earlier := self._earlier(numbers)):
            return [numbers, *earlier]
        needed = 2 if is_expected else _SHAPES_TO_BOUND[self.is_lone]
        if len(self.seen) + 1 < needed:
            return []
        earlier = self._earlier(numbers)
        is_overdue = self.unserved >= _SHAPES_TO_BOUND_ALL[self.is_lone]
        if is_overdue or len(self.models) > 1:
            counts, odd = _distinct_sizes([numbers, *earlier], is_size)
            varies = max(odd) > 1 or max(counts) >= 2 * needed or self.unserved >= 4 * needed
            if varies if is_overdue else min(odd) > 1:
                return [numbers, *earlier]
        groups: dict[bytes, list[np.ndarray]] = {}
        for each in earlier:
            groups.setdefault(((each != numbers) & is_size).tobytes(), [numbers]).append(each)
        for _, group in sorted(groups.items(), key=lambda pair: pair[0].count(1)):
            if len(group) >= needed:
                counts, odd = _distinct_sizes(group, is_size)
                count = min(counts)
                is_round = not is_expected and 2 * max(odd) < needed
                if count >= needed * (2 + self.is_lone if is_round else 1):
                    return group
        return []
