"""Decides whether a region is compiled whole, by what its *place* has cost so far."""

import enum
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from deferfuse.backends.pjrt import client
from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.payoff import BRIEF_SECONDS, Savings
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import Program
from deferfuse.graph.region import unpack
from deferfuse.ops.interpreting import is_interpreted
from deferfuse.runtime.floor.habits import Habits
from deferfuse.runtime.recipes import Recipe

# A place may owe this many times a new compile. A fixed model runs a lone op at many shapes.
ADVANCE, _ADVANCE_OF_AN_OP = 8, 24
# Where ATen can stand in, all places together may owe this many brief compiles.
ADVANCE_OF_ALL = 12
# For this many regions after one was restless, a brief compile gets a smaller advance.
_NEARBY, _ADVANCE_NEARBY = 256, 3
# What a compile may spend on repeats of its ops before it has paid, in seconds.
_PATIENCE, _MOST_LAYERS = 10.0, 100
_COMMON_WITHIN, _MOST_PLACES, _LEAST_LIKENESS = 64, 128, 0.4


class Way(enum.Enum):
    WHOLE = enum.auto()
    BY_LAYERS = enum.auto()  # most of its compile would go to repeats
    SPRAWLING = enum.auto()  # or to a few ops at hundreds of sizes
    RESTLESS = enum.auto()  # compiles of regions like it have not paid
    SLIGHT = enum.auto()  # nor have those of many other small regions


def _outline(plans: Sequence[Plan]) -> int:
    """The ops apart from their sizes. Those of an optimizer's lists say which parameters it has."""
    return hash(tuple(plan.id if plan.has_items else plan.template for plan in plans))


def _is_slight(plans: Sequence[Plan], seconds: float) -> bool:
    """Whether it is a small region, which ATen runs about as quickly as an executable would."""
    return len(plans) > 1 and seconds < BRIEF_SECONDS and any(map(is_interpreted, plans))


def _saving(plans: Sequence[Plan]) -> float:
    """What its ops would cost one by one."""
    return sum([plan.step_count for plan in plans]) * client.planning_backend().piece_seconds


def sprawls(program: Program) -> bool:
    """Whether compiling its ops one by one, at a few bounds each, would be the quicker."""
    least, each, _ = client.planning_backend().compile_seconds
    templates = {node.plan.id: node.plan.template for node in program.nodes}
    alone = sum(min(count, _ADVANCE_OF_AN_OP) for count in Counter(templates.values()).values())
    return each * len(templates) > (least + each) * alone


def _way_by_size(recipe: Recipe) -> tuple[Way, float]:
    """And the seconds that compiling it whole would take."""
    nodes, offsets = recipe.program.nodes, unpack(recipe.offsets)
    backend, plans = client.planning_backend(), [node.plan for node in nodes]
    (least, each, _), seconds = backend.compile_seconds, backend.seconds_to_compile(plans)
    if sprawls(recipe.program):
        return Way.SPRAWLING, seconds
    repeats, patience = seconds - least - each * len({plan.id for plan in plans}), _PATIENCE
    # In a loop along a sequence the rounds have other offsets, so XLA shares no kernel among them.
    slices = {(node.plan.id, offsets[at]) for node in nodes for at in node.offset_slots}
    if max(Counter(plan for plan, _ in slices).values(), default=0) > _MOST_LAYERS:
        seconds, repeats, patience = seconds + 4 * repeats, 5 * repeats, _PATIENCE / 2
    # `deferfuse check` reports on the steady state, in which it is whole.
    is_long = repeats > patience and client.planned_target() is None
    return Way.BY_LAYERS if is_long else Way.WHOLE, seconds


class Place:
    """Regions that are made of much the same ops.

    A line of source would not do: one `loss.item()` ends many kinds, and many lines end one kind.
    """

    def __init__(self, ops: set[Hashable], is_lone: bool = False) -> None:
        self.ops, self.is_lone, self.habits = ops, is_lone, Habits()
        # In Strict mode each layer runs an op at a size that will not come back.
        self.savings = Savings(0 if is_lone else _COMMON_WITHIN)
        # The compiles that have yet to pay: their seconds, and the outline of an exact one.
        self.owed: dict[CacheKey, tuple[float, int | None]] = {}
        # Those that it has seen, and whether each is trusted: it has a bound, or has paid.
        self.outlines: RecentlyUsed[int, bool] = RecentlyUsed(_NEARBY)
        self.advance = _ADVANCE_OF_AN_OP if is_lone else ADVANCE
        self.newest: Counter[str] = Counter()  # the ops of its last region, if that was new
        self.splits = 0  # its regions that were restless
        self.sample: Program | None = None  # one of them, to tell the user how the next differs


class Choice(NamedTuple):
    place: Place
    way: Way
    seconds: float  # of compiling it whole


class Places:
    """The caller holds the scheduler's lock."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Take no region seen so far as a sign that a program is restless."""
        self._all: deque[Place] = deque(maxlen=_MOST_PLACES)
        self._lone: RecentlyUsed[int, Place] = RecentlyUsed(4 * _MOST_PLACES)  # by template
        self._choices: RecentlyUsed[CacheKey, Choice] = RecentlyUsed(4096)
        self._slight: set[CacheKey] = set()  # the compiles of small regions that have yet to pay
        self.regions, self.last_split = 0, -_NEARBY  # counts of regions

    @property
    def are_restless(self) -> bool:
        return self.regions - self.last_split < _NEARBY

    @property
    def are_wary(self) -> bool:
        return self.are_restless or len(self._slight) >= ADVANCE_OF_ALL

    def _place_of(self, plans: Sequence[Plan]) -> Place | None:
        """None for a region that can only be compiled whole."""
        if len(plans) == 1 and not plans[0].has_items:
            lone = self._lone.get(plans[0].template) or Place(set(), is_lone=True)
            self._lone.put(plans[0].template, lone)
            return lone if is_interpreted(plans[0]) else None
        if any(plan.has_effect for plan in plans):
            return None
        # Names hold together regions whose static arguments or lists change.
        ops: set[Hashable] = {plan.name for plan in plans}
        ops |= {plan.template for plan in plans if not plan.has_items}

        def likeness(place: Place) -> float:
            return len(ops & place.ops) / len(ops | place.ops)

        place = max(self._all, key=likeness, default=None)
        if place is None or likeness(place) < _LEAST_LIKENESS:
            place = Place(ops)
        else:
            self._all.remove(place)
        self._all.append(place)
        return place

    def _is_overdrawn(self, place: Place, seconds: float, is_trusted: bool = False) -> bool:
        advance = place.advance
        if self.are_restless and seconds < BRIEF_SECONDS and not is_trusted:
            advance = 0 if client.planning_backend().interprets else min(advance, _ADVANCE_NEARBY)
        debt = sum(min(owed, seconds) for owed, _ in place.owed.values())
        return debt > (advance - 0.5) * seconds

    def without_recipe(self, plans: Sequence[Plan], may_compile: bool) -> Choice | None:
        """For a new region that will not be compiled. Its recipe would cost more than its run."""
        place, outline = self._place_of(plans), _outline(plans)
        if place is None or (is_trusted := place.outlines.get(outline)):
            return None
        place.outlines.put(outline, False)
        seconds = client.planning_backend().seconds_to_compile(plans)
        if (len(self._slight) >= ADVANCE_OF_ALL or not may_compile) and _is_slight(plans, seconds):
            has_paid = place.savings.have_paid(outline, _saving(plans), seconds, self.regions)
            if not (has_paid and may_compile):
                self.last_split = self.regions
                return Choice(place, Way.SLIGHT, seconds)
            place.outlines.put(outline, True)
        elif is_trusted is None and self._is_overdrawn(place, seconds):
            return Choice(place, Way.RESTLESS, seconds)
        return None

    def _first_choice(self, recipe: Recipe, may_compile: bool) -> Choice | None:
        recorded = [node.plan for node in recipe.graph.nodes]
        if (place := self._place_of(recorded)) is None:
            return None
        way, seconds = _way_by_size(recipe)
        is_trusted = bool(place.outlines.get(outline := _outline(recorded)))
        if recipe.padding is not None and not (place.is_lone or is_trusted):
            # The exact compiles showed which sizes vary, and the first bound ends their line.
            place.owed = {key: each for key, each in place.owed.items() if each[1] != outline}
        earlier, place.newest = place.newest, Counter(plan.name for plan in recorded)
        if earlier != place.newest and earlier.keys() == place.newest.keys():
            place.advance = max(place.advance - 2, 2)  # a loop's count has changed, and will again
        way = Way.RESTLESS if self._is_overdrawn(place, seconds, is_trusted) else way
        if way is Way.WHOLE and may_compile:
            place.owed[recipe.key] = seconds, None if recipe.padding else outline
            place.habits.note_sizes(recipe.graph.nodes)
            if _is_slight(recorded, seconds):
                self._slight.add(recipe.key)
            is_trusted |= recipe.padding is not None
        place.outlines.put(outline, is_trusted)
        self._choices.put(recipe.key, choice := Choice(place, way, seconds))
        return choice

    def _note_paid(self, place: Place, key: CacheKey) -> None:
        place.owed.pop(key, None)
        self._slight.discard(key)

    def choice_for(self, recipe: Recipe, is_compiled: bool, may_compile: bool) -> Choice | None:
        """Count a launch. None if it runs whole, which saves what its ops would cost one by one."""
        choice = self._choices.get(recipe.key)
        if choice is not None and recipe.padding is not None and not choice.place.is_lone:
            self._note_paid(choice.place, recipe.key)  # serving again, a bound has saved a compile
        if choice is not None:
            choice.place.newest = Counter()
        elif not is_compiled:
            choice = self._first_choice(recipe, may_compile)
        if choice is None:
            return None
        place, is_whole = choice.place, is_compiled or choice.way is Way.WHOLE
        if recipe.key in place.owed or (may_compile and not is_whole):
            saving = _saving([node.plan for node in recipe.program.nodes])
            if place.savings.have_paid(recipe.key, saving, choice.seconds, self.regions):
                self._note_paid(place, recipe.key)
                return None
        return None if is_whole else choice


places = Places()
