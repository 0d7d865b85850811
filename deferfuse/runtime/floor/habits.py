"""What repeats in the regions of one place: which sizes, and which chains of ops."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.plan import Plan, Size
from deferfuse.liveness.analysis import Wired
from deferfuse.runtime.floor import chains
from deferfuse.runtime.floor.chains import Chain, Link
from deferfuse.runtime.recipes import Recipe

_MOST_REMEMBERED = 16
# Chains are learned from this many regions that ran op by op, and then at these intervals.
_FIRST_LESSON, _SECOND_LESSON, _LESSON_GROWTH = 7, 1024, 4
# Only in this many regions after a lesson are chains compiled, so that compiling ends.
_TRIAL_REGIONS = 10
_SIGHTINGS_TO_FUSE = 2

_sizes: RecentlyUsed[int, frozenset[int]] = RecentlyUsed(2**13)


def _sizes_of(plan: Plan) -> frozenset[int]:
    if (known := _sizes.get(plan.id)) is None:
        parts = [part for step in plan.steps for part in (*step.parts(), *step.destinations)]
        sizes = {size for each in (*plan.storages, *parts) for size in getattr(each, "shape", ())}
        sizes |= {part.value for part in parts if isinstance(part, Size)}
        _sizes.put(plan.id, known := frozenset(sizes))
    return known


class Habits:
    def __init__(self) -> None:
        self._sizes: deque[set[int]] = deque()
        self._presence: Counter[int] = Counter()
        self._regions: deque[list[Link]] = deque(maxlen=_MOST_REMEMBERED)
        self._chains: list[Chain] = []
        self._count, self._end_of_trial, self._next_lesson = 0, 0, _FIRST_LESSON
        self._sightings: Counter[Hashable] = Counter()
        self._fused: set[Chain] = set()
        self.exact: set[int] = set()  # templates that cannot be padded, and would keep a chain so

    def note_sizes(
        self, nodes: Iterable[Wired], is_kept: bool = True, sprawls: bool = False
    ) -> tuple[set[int], set[int]]:
        """Return those of a region's sizes that have rarely been seen here, and not always."""
        plans = {node.plan for node in nodes}
        users = Counter(size for plan in plans for size in _sizes_of(plan))
        if sprawls:
            passing = {size for size in users if size > 1 and 16 * users[size] < len(plans)}
            return passing, passing
        sizes, count = set(users), len(self._sizes)
        unsteady = {size for size in sizes if size > 1 and self._presence[size] < count}
        rare = {size for size in unsteady if 4 * self._presence[size] <= count}
        if is_kept:
            self._sizes.append(sizes)
            self._presence.update(sizes)
            if count == _MOST_REMEMBERED:
                self._presence -= Counter(self._sizes.popleft())
        return rare, unsteady

    def divide(self, nodes: Sequence[Wired], may_learn: bool) -> list[tuple[range, Chain | None]]:
        """A region's chains and lone ops."""
        links = [Link(node.plan.template, node.plan.id) for node in nodes]
        if may_learn:
            self._regions.append(links)
            self._count += 1
            if self._count == self._next_lesson:
                self._chains = chains.learn(self._regions, self.exact)
                self._end_of_trial = self._count + _TRIAL_REGIONS
                self._next_lesson = max(_SECOND_LESSON, self._count * _LESSON_GROWTH)
                self._sightings.clear()
                self._fused.clear()
            elif self._count == self._end_of_trial:
                self._chains = [chain for chain in self._chains if chain in self._fused]
        return chains.cover(links, self._chains)

    def fuses(self, chain: Chain, recipe: Recipe, has_executable: bool, may_learn: bool) -> bool:
        """Whether a chain runs as one executable. It must recur, with its wiring and its sizes."""
        kind = recipe.key if recipe.padding is None else recipe.padding.model  # at any bounds
        is_on_trial = may_learn and self._count < self._end_of_trial
        if is_on_trial:
            self._sightings[kind] += 1
        fuses = has_executable or (may_learn and self._sightings[kind] >= _SIGHTINGS_TO_FUSE)
        if fuses and is_on_trial:
            self._fused.add(chain)
        return fuses
