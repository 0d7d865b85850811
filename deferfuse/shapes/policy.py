"""Decides when one padded executable should serve a program at many sizes.

Recording knows nothing of this: every region has true sizes, and its own recipe. Programs that
differ only in their numbers form a family, and a *model* says how the family's numbers vary.
"""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.payoff import BRIEF_SECONDS
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, ID_BLOCK, Graph, Region
from deferfuse.shapes.families import Family
from deferfuse.shapes.guess import at_other_lengths, declared_numbers
from deferfuse.shapes.ladder import FIXED, Ladder
from deferfuse.shapes.observations import Observer
from deferfuse.shapes.rules import SizeRules
from deferfuse.shapes.size_models import Model, Observation, PaddedResults, Padding

_MOST_NUMBERS = 2**23
# How many sizes before a growing loop was noticed it may have begun.
_LEAD = 3
# Beyond this many shapes, a region's sizes are explained anew only when their count has doubled.
_MOST_FITS = 16
UNEXPLAINED = "its sizes could not be analysed"


def _is_long(program: Program) -> bool:
    plans = [node.plan for node in program.nodes]
    return client.planning_backend().seconds_to_compile(plans) >= BRIEF_SECONDS


def _never_came_back(family: Family) -> bool:
    """Whether a long compile served only one launch. An epoch's short last batch follows many."""
    program = family.latest() if family.latest else None
    return program is not None and program.launches <= 1 and _is_long(program)


def _unchosen_lengths(program: Program) -> dict[int, Ladder]:
    """Those of a training step's tokens that nobody would have chosen, as a tokenizer's are."""
    tokens = (each for each in program.inputs.values() if each.ndim == 2 and each.dtype == np.int64)
    lengths = {each.shape[1] for each in tokens if each.shape[0] > 2}
    lengths = {
        size for size in lengths if size > 32 and size % 8 and size % 10 and 1 < size % 32 < 31
    }
    trains = lengths and any(node.plan.name.endswith("backward") for node in program.nodes)
    return {size: Ladder.around(size, 1.25) for size in lengths if trains and _is_long(program)}


def _feeders(region: Region) -> set[int]:
    """The regions that made its inputs, by their first ids."""
    return {identity - identity % ID_BLOCK for identity in region.inputs}


class SizePolicy:
    """The caller holds the scheduler's lock."""

    def __init__(self) -> None:
        self.exact_scopes: list[None] = []  # one for each that is open, on any thread
        self.foreseen: list[Padding] = []  # to compile now, since they will probably be needed
        self._is_on: bool | None = None
        self._families: RecentlyUsed[int, Family] = RecentlyUsed(_MOST_NUMBERS)
        self._observer = Observer()
        self._makers: RecentlyUsed[int, PaddedResults] = RecentlyUsed(4096)  # by first id
        self._lone: deque[tuple[Family, Observation]] = deque(maxlen=16)
        self._ladders: dict[int, Ladder] = {}  # by declared bound
        self._expected: Collection[int] | None = None

    @property
    def is_automatic(self) -> bool:
        if self._is_on is None:
            self._is_on = config.dynamic_shapes()
        return self._is_on and not self.exact_scopes

    def forget(self) -> None:
        """Take no size seen so far as a sign that sizes vary."""
        self._families.clear()
        self._makers.clear()
        self._lone.clear()
        self._ladders.clear()

    def _ladder_for(self, bound: int | None) -> Ladder:
        if bound is None:
            return Ladder()
        return self._ladders.setdefault(bound, Ladder(bound, declared=True))

    @contextlib.contextmanager
    def expecting(self, varying: Collection[int] | None) -> Iterator[None]:
        """For the pieces of a region: these of its sizes vary, and the others come back."""
        earlier, self._expected = self._expected, varying
        try:
            yield
        finally:
            self._expected = earlier

    def _hints(self, observation: Observation) -> dict[int, Ladder]:
        """Lengths that are known to vary: those of padded inputs, and of compiled graphs."""
        hints = {
            each.lengths[0]: self._ladder_for(each.bound)
            for declared in {node.declared for node in observation.program.nodes}
            for each in declared
        }
        if self._expected is not None:
            rare = set(observation.numbers.tolist()).intersection(self._expected)
            return dict.fromkeys(sorted(rare), FIXED)
        for operand in observation.program.inputs if len(self._makers) else ():
            identity = observation.region.inputs[FIRST_INPUT - operand]
            maker = self._makers.get(identity - identity % ID_BLOCK)
            if maker is not None:
                hints = maker.lengths_of(identity % ID_BLOCK) | hints
        return {size: each for size, each in hints.items() if each.declared or self.is_automatic}

    def _model(
        self,
        rules: SizeRules,
        observation: Observation,
        observed: list[np.ndarray],
        hints: dict[int, Ladder],
        earlier: Model | None = None,
    ) -> Model:
        """It keeps the ladders of an `earlier` model of the family."""
        declared = declared_numbers(observation.program, observation.forms).items()
        ladders = {at: self._ladder_for(each.bound) for at, each in declared}
        return Model(rules, observed, hints, ladders | (earlier.ladders if earlier else {}))

    def _guessed(self, observation: Observation, hints: dict[int, Ladder]) -> Model | None:
        lengths = [size for size in hints if size > 1]
        others = at_other_lengths(observation.program, observation.forms, lengths)
        rules = SizeRules.fit([observation.numbers, *others], observation.roles)
        return (
            None if rules is None else self._model(rules, observation, [observation.numbers], hints)
        )

    def _new_model(
        self, family: Family, observation: Observation, hints: dict[int, Ladder]
    ) -> Model | None:
        count = family.unserved
        if not family.is_lone and count > _MOST_FITS and count.bit_count() > 1 and not hints:
            return None
        # Once a guess has missed, two observations are a better guide than another guess.
        is_expected = (
            bool((hints or len(family.seen) == 1) and family.models) and not family.is_lone
        )
        observed = family.evidence(observation) if self.is_automatic else []
        if not observed and (is_expected or (self.is_automatic and _never_came_back(family))):
            observed = family.evidence(observation, is_expected=True)
        if not observed or (rules := SizeRules.fit(observed, observation.roles)) is None:
            return self._guessed(observation, hints) if hints else None
        earlier = family.models[0] if family.generates and family.models else None
        model = self._model(rules, observation, observed, hints, earlier)
        if (start := model.start_of_growth(observed)) is not None:
            family.generates = not family.is_lone
            self._foresee(start, observation.region)
        return model

    def _foresee(self, start: int, loop: Region) -> None:
        """Bound the programs that led up to a growing loop: the next prompt has another length."""
        ladder, feeders = Ladder.around(start, 2), _feeders(loop)
        while self._lone:
            family, observation = self._lone.pop()
            if observation.region.first in feeders:
                family.generates = not family.is_lone
                feeders |= _feeders(observation.region)
            edges = *observation.program.inputs.values(), *observation.program.outputs.values()
            sizes = (size for each in edges for size in each.shape)
            near = [size for size in sizes if max(2, start - _LEAD) <= size <= start]
            if near and len(family.seen) == 1 and not family.models:
                model = self._guessed(observation, {Counter(near).most_common(1)[0][0]: ladder})
                if model is not None and (padding := model.padding_for(observation)) is not None:
                    family.models.append(model)
                    self.foreseen.append(padding)

    def padded(self, region: Region, graph: Graph, program: Program) -> Padding | Program:
        """How to pad a new region, or else its exact program, which may remark on why."""
        is_wanted = (
            self.is_automatic or self._ladders or any(node.declared for node in program.nodes)
        )
        if not is_wanted or not program.nodes or program.has_effect:
            return program
        try:
            return self._choose(region, graph, program)
        except Exception as error:
            # Padding only saves compiles, so no program is lost over it.
            return replace(program, remark=f"{UNEXPLAINED}: {error!r}")

    def _choose(self, region: Region, graph: Graph, program: Program) -> Padding | Program:
        observation = self._observer.observe(region, graph, program)
        family = self._families.get(observation.structure) or Family(len(program.nodes) == 1)
        hints = self._hints(observation)
        if self._expected is not None and not hints and not family.is_lone:
            return program
        if not (hints or family.seen) and self.is_automatic:
            hints = _unchosen_lengths(program)
        models = (each for each in family.models if each.is_declared or self.is_automatic)
        solved = ((each, each.rules.solve(observation.numbers)) for each in models)
        model, sizes = next((pair for pair in solved if pair[1]), (None, None))
        is_new = family.is_new(observation.numbers)
        if model is None:
            family.unserved += is_new
            if (model := self._new_model(family, observation, hints)) is not None:
                family.models.appendleft(model)
        if is_new:
            family.add(observation.numbers)
        self._families.put(
            observation.structure, family, 256 + observation.numbers.size * len(family.seen)
        )
        if model is None:
            self._lone.append((family, observation))
            if self.is_automatic and family.unserved <= _MOST_FITS and family.evidence(observation):
                program = replace(program, remark="too many sizes vary independently to be bounded")
            family.latest = weakref.ref(program)
            return program
        family.latest = None
        if (padding := model.padding_for(observation, sizes)) is None:
            return replace(program, remark=model.refusal)
        self.foreseen += model.tighter_paddings(observation, padding.sizes)
        return padding

    def is_current(self, padding: Padding) -> bool:
        return padding.is_current() and (padding.model.is_declared or self.is_automatic)

    def note_launch(self, region: Region, padding: Padding, may_compile: bool) -> None:
        """Retires the padding if its shape has settled, or deserves a tighter bound."""
        self._makers.put(region.first, padding.results)
        family = self._families.get(padding.structure)
        if family is None or padding.model.is_declared or not may_compile:
            return
        shape = hash(region.fingerprint)
        padding.has_settled = family.savings.have_paid(shape, *padding.note_launch())


size_policy = SizePolicy()
