"""One thread's recent regions, and the launch that they suggest will come next.

Nothing here bears on a value. A guess is used only if it is the very launch that the cut asks for.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.counters import counters
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.region import ID_BLOCK, unpack
from deferfuse.runtime.ahead import trends
from deferfuse.runtime.launches import Guess, Launch
from deferfuse.runtime.recipes import Recipe

_MOST_REGIONS, _MOST_EVENTS, _MOST_RECIPES, _MOST_ROUNDS = 64, 128, 32, 4
# A region is launched ahead while it has credit. A right forecast earns one, launched or not.
_MOST_CREDIT, _COST_OF_A_MISS = 16, 4
# After a few wrong forecasts in a row the other rounds are tried, and after many there are pauses.
_PATIENCE, _PAUSE = 4, 7


class _Round(NamedTuple):
    name: Hashable  # the same for a region at any sizes
    inputs: Sequence[int] = ()  # empty if it could not have been launched ahead
    lengths: Sequence[int] = ()  # of the inputs that had just been uploaded
    numbers: bytes = b""
    places: bytes = b""  # its sizes if it is padded, or else the offsets that move
    is_padded: bool = False


class _Habit:
    """What is known of the regions with one name."""

    def __init__(self) -> None:
        self.credit, self.was_right = 0, False
        self.errors = self.pause = 0
        # Whether a round follows from the latest ones, as a token does, or from those a whole
        # period ago, as each batch of an accumulation does.
        self.goes_by_latest = False
        self.inputs: Sequence[int] = ()  # in its last round
        # By the lengths of its batch, or if it is padded, by its bounds.
        self.recipes: dict[tuple[bool, Sequence[int]], Recipe] = {}

    def note(self, recipe: Recipe, lengths: Sequence[int]) -> None:
        if len(self.recipes) >= _MOST_RECIPES:
            self.recipes.clear()
        if (padding := recipe.padding) is None:
            self.recipes[False, lengths] = recipe
        else:
            self.recipes.pop((False, lengths), None)
            self.recipes[True, padding.limits[1]] = recipe

    def padded_for(self, sizes: Sequence[int]) -> Recipe | None:
        bounds = (highest for is_padded, highest in self.recipes if is_padded)
        fitting = [each for each in bounds if all(map(int.__le__, sizes, each))]
        return self.recipes[True, min(fitting, key=math.prod)] if fitting else None

    def judge(self, is_right: bool) -> None:
        credit = self.credit + (1 if is_right else -_COST_OF_A_MISS * self.was_right)
        self.credit, self.was_right = max(-_MOST_CREDIT, min(credit, _MOST_CREDIT)), is_right
        self.errors = 0 if is_right else self.errors + 1
        self.goes_by_latest ^= self.errors % _PATIENCE == _PATIENCE - 1
        self.pause = _PAUSE * (self.errors > 4 * _PATIENCE)


class Forecast:
    """The caller holds the scheduler's lock, but for `note_upload`."""

    def __init__(self) -> None:
        self.is_waiting = False  # to make a guess, once the next region has begun
        self._rounds: deque[_Round] = deque(maxlen=_MOST_REGIONS)
        self._habits: RecentlyUsed[Hashable, _Habit] = RecentlyUsed(_MOST_REGIONS // 4)
        # The first id of each of the thread's latest uploads and regions, and an upload's shape.
        self._events: deque[tuple[int, Sizes]] = deque(maxlen=_MOST_EVENTS)
        self._period = 0
        self._earlier: list[_Round] = []  # the last few rounds of the region that is due
        self._guess: tuple[Guess, _Habit, bool] | None = None  # and whether it was to be launched

    @property
    def has_habits(self) -> bool:
        """Whether there has been a region that could be launched ahead."""
        return len(self._habits) > 0

    def note_upload(self, identity: int, shape: Sizes) -> None:
        self._events.append((identity, shape))

    def _lengths_in(self, inputs: Sequence[int], habit: _Habit) -> Sequence[int]:
        wanted, events = set(inputs).difference(habit.inputs), self._events.copy()
        return tuple(chain.from_iterable([shape for each, shape in events if each in wanted]))

    def note_cut(self, launch: Launch) -> None:
        """For a region's first launch, which gets the guess if that was right."""
        region, recipe, rounds = launch.region, launch.recipe, self._rounds
        self._settle(launch)
        name = len(region.fingerprint), len(region.inputs), len(region.numbers)
        if recipe is None or not recipe.may_run_ahead:
            rounds.append(_Round(name))
        else:
            if (habit := self._habits.get(name)) is None:
                self._habits.put(name, habit := _Habit())
            inputs = recipe.inputs_of(region)
            lengths, is_padded = self._lengths_in(inputs, habit), recipe.padding is not None
            rounds.append(
                _Round(name, inputs, lengths, region.numbers, recipe.places_of(region), is_padded)
            )
            habit.inputs = inputs
            habit.note(recipe, lengths)
        if self.has_habits and not (self._period and rounds[-1 - self._period].name == name):
            self._period = trends.period_of([each.name for each in rounds])
        self._events.append((launch.position, ()))
        self._earlier = self._rounds_of_next()
        self.is_waiting = len(self._earlier) > 1

    def _settle(self, launch: Launch) -> None:
        if self._guess is not None:
            (guess, habit, is_launched), self._guess = self._guess, None
            guess.is_open = False
            habit.judge(is_right := guess.is_of(launch))
            if is_launched and is_right:
                launch.guess = guess
            elif is_launched:
                counters.misses += 1

    def _rounds_of_next(self) -> list[_Round]:
        """The oldest first."""
        rounds, stride = self._rounds, self._period
        if not stride or (habit := self._habits.get(name := rounds[-stride].name)) is None:
            return []
        if habit.pause:
            habit.pause -= 1
            return []
        if habit.goes_by_latest:
            stride = next(at for at in range(1, stride + 1) if rounds[-at].name == name)
            if rounds[-1 - stride].name != rounds[-1].name:
                return []
        earlier = (rounds[-at] for at in range(stride, len(rounds) + 1, stride)[:_MOST_ROUNDS])
        return [*takewhile(lambda each: each.inputs and each.name == name, [*earlier])][::-1]

    def _next_inputs(self, before: Sequence[int], last: Sequence[int]) -> list[int] | None:
        """Each comes from as many events later again. None if one of those has yet to happen."""
        events = [identity for identity, _ in self._events.copy()]
        order = {identity: at for at, identity in enumerate(events)}
        inputs = []
        for old, new in zip(before, last, strict=False):
            if distance := new - old:
                early, late = order.get(old - old % ID_BLOCK), order.get(new - new % ID_BLOCK)
                # Otherwise it may be one of many batches that were uploaded together, long ago.
                if early is not None and late is not None and late >= early:
                    if 2 * late - early >= len(events):
                        return None
                    distance = events[2 * late - early] - events[late]
            inputs.append(new + distance)
        return inputs

    def guess(self) -> Guess | None:
        """What to launch now, if anything. It goes on waiting while an input has yet to come."""
        if not self.is_waiting:
            return None
        *_, before, last = earlier = self._earlier
        if (inputs := self._next_inputs(before.inputs, last.inputs)) is None:
            return None
        self.is_waiting, habit = False, self._habits.get(last.name)
        if habit is None or (guess := self._foreseen(earlier, habit, inputs)) is None:
            return None
        self._guess = guess, habit, (is_trusted := habit.was_right and habit.credit > 0)
        counters.guesses += is_trusted
        return guess if is_trusted else None

    def _foreseen(self, earlier: list[_Round], habit: _Habit, inputs: list[int]) -> Guess | None:
        lengths = self._lengths_in(inputs, habit)
        recipe = habit.recipes.get((False, lengths))
        earlier = [each for each in earlier if len(each.lengths) == len(lengths)]
        alike = [each for each in earlier if each.is_padded == (recipe is None)]
        if not earlier or (
            recipe is None and all(each.lengths == alike[0].lengths != lengths for each in alike)
        ):
            return None
        numbers, places = (
            trends.continued(words, [each.lengths for each in rounds], lengths) if rounds else b""
            for rounds, words in (
                (earlier, [each.numbers for each in earlier]),
                (alike, [each.places for each in alike]),
            )
        )
        if numbers is None or places is None:
            return None
        recipe = recipe or habit.padded_for(unpack(places))
        if recipe is None or len(numbers + places) != recipe.word_bytes:
            return None
        return Guess(recipe, inputs, numbers + places)
