"""Decides when one padded executable should serve a program at many sizes.

Recording knows nothing of this: every region has true sizes, and its own recipe. Programs that
differ only in their numbers form a family, and a *model* says how the family's numbers vary.
"""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from deferfuse import config
from deferfuse.cache.key import wiring
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, ID_BLOCK, Graph, Region, unpack
from deferfuse.shapes.forms import Form, Role
from deferfuse.shapes.guess import at_other_lengths
from deferfuse.shapes.known_lengths import at_known_lengths
from deferfuse.shapes.ladder import Ladder
from deferfuse.shapes.rules import SizeRules
from deferfuse.shapes.size_models import Model, Observation, Padding

_MOST_NUMBERS = 2**23
_MOST_FORMS = 2**17  # in steps
_MOST_OBSERVATIONS, _MOST_MODELS = 32, 16
# A fixed model runs one op at many shapes, so a lone op needs more evidence than a region.
_SHAPES_TO_BOUND = {False: 3, True: 6}
# A shape has settled when it makes up this many of its family's recent launches. In Strict mode
# each layer launches the same op at a length that will never come back.
_SETTLED = {False: (16, 128), True: (256, 1024)}
# A declaration waits this many new regions for the one that it is meant for.
_DECLARATION_LIFE = 4
# How many sizes before a growing loop was noticed it may have begun.
_LEAD = 3
UNEXPLAINED = "its sizes could not be analysed"


@dataclass
class _Family:
    numbers: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=_MOST_OBSERVATIONS))
    models: deque[Model] = field(default_factory=lambda: deque(maxlen=_MOST_MODELS))
    launches: deque[bytes] = field(default_factory=deque)
    counts: Counter[bytes] = field(default_factory=Counter)


class _Declaration(NamedTuple):
    ladder: Ladder
    expiry: int


def _evidence(
    family: _Family, observation: Observation, expected: bool = False
) -> list[np.ndarray]:
    """Earlier numbers that differ from these in the same places, if they show a varying size."""
    numbers, is_size = observation.numbers, observation.roles != Role.PLACE
    needed = 2 if expected else _SHAPES_TO_BOUND[len(observation.program.nodes) == 1]
    if len(family.numbers) + 1 < needed:
        return []
    groups: dict[bytes, list[np.ndarray]] = {}
    for earlier in reversed(family.numbers):
        groups.setdefault(((earlier != numbers) & is_size).tobytes(), [numbers]).append(earlier)
    for mask, group in sorted(groups.items(), key=lambda pair: sum(pair[0])):
        if len(group) < needed:
            continue
        columns = np.unique(np.stack(group)[:, np.frombuffer(mask, bool)], axis=1).T.tolist()
        count = min((len(set(column)) for column in columns), default=0)
        # The sizes of a network's layers are mostly round, and those of its data are not.
        odd = max((sum(size % 8 > 0 for size in set(column)) for column in columns), default=0)
        if count >= 3 * needed or (count >= needed and (expected or 2 * odd >= needed)):
            return group
    return []


class SizePolicy:
    """The caller holds the runtime's lock."""

    def __init__(self) -> None:
        self.exact_scopes: list[None] = []  # one for each that is open, on any thread
        self.foreseen: list[Padding] = []  # to compile now, since they will probably be needed
        self._is_on: bool | None = None
        self._families: RecentlyUsed[int, _Family] = RecentlyUsed(_MOST_NUMBERS)
        self._forms: RecentlyUsed[tuple[int, tuple[int, ...]], Form] = RecentlyUsed(_MOST_FORMS)
        self._makers: RecentlyUsed[int, Padding] = RecentlyUsed(4096)  # by first id
        self._lone: deque[tuple[_Family, Observation]] = deque(maxlen=16)
        self._declared: dict[int, _Declaration] = {}
        self._ladders: dict[int, Ladder] = {}  # by declared bound
        self._clock = 0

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
        self._declared, self._ladders = {}, {}

    def declare(self, size: int, bound: int | None) -> None:
        if bound is not None:
            ladder = self._ladders.setdefault(bound, Ladder(bound, declared=True))
        elif self.is_automatic:
            ladder = Ladder()
        else:
            return
        # Replaced whole, since this alone is called without the lock.
        self._declared = {
            **self._declared,
            size: _Declaration(ladder, self._clock + _DECLARATION_LIFE),
        }

    def _observe(self, region: Region, graph: Graph, program: Program) -> Observation:
        program, forms = replace(program, offsets=unpack(region.offsets)), []
        for node in program.nodes:
            identity = node.plan.id, program.offsets_of(node)
            if (form := self._forms.get(identity)) is None:
                form = Form.of(node.plan, identity[1])
                self._forms.put(identity, form, len(form.steps) + 1)
            forms.append(form)
        outlines = [form.outline for form in forms]
        donors = [operand in graph.consumed for operand in program.inputs]
        return Observation(
            region,
            graph,
            program,
            forms,
            fingerprint(([each.structure for each in outlines], wiring(program), donors)),
            np.concatenate([each.roles for each in outlines]),
            np.concatenate([each.numbers for each in outlines]),
        )

    def _hints(self, observation: Observation) -> dict[int, Ladder]:
        """Lengths that are known to vary: those of padded inputs, and those just declared."""
        self._clock += 1
        self._declared = {
            size: each for size, each in self._declared.items() if each.expiry >= self._clock
        }
        hints = {size: each.ladder for size, each in self._declared.items()}
        for operand in observation.program.inputs if len(self._makers) else ():
            identity = observation.region.inputs[FIRST_INPUT - operand]
            maker = self._makers.get(identity - identity % ID_BLOCK)
            if maker is not None:
                hints = maker.lengths_of(identity % ID_BLOCK) | hints
        return {size: each for size, each in hints.items() if each.declared or self.is_automatic}

    def _guessed(self, observation: Observation, hints: dict[int, Ladder]) -> Model | None:
        lengths = [size for size in hints if size > 1]
        others = at_known_lengths(observation.program, observation.forms)
        others = others or [at_other_lengths(observation.program, observation.forms, lengths)]
        rules = SizeRules.fit([observation.numbers, *others], observation.roles)
        return None if rules is None else Model(rules, [observation.numbers], hints)

    def _new_model(
        self, family: _Family, observation: Observation, hints: dict[int, Ladder]
    ) -> Model | None:
        # Once a guess has missed, two observations are a better guide than another guess.
        expected = bool(hints and family.models)
        observed = _evidence(family, observation, expected) if self.is_automatic or hints else []
        if not observed or (rules := SizeRules.fit(observed, observation.roles)) is None:
            return self._guessed(observation, hints) if hints else None
        model = Model(rules, observed, hints)
        if (start := model.start_of_growth(observed)) is not None:
            self._foresee(start)
        return model

    def _foresee(self, start: int) -> None:
        """Bound the programs that led up to a growing loop: the next prompt has another length."""
        ladder = Ladder.around(start)
        while self._lone:
            family, observation = self._lone.pop()
            shapes = [
                each.shape
                for each in (
                    *observation.program.inputs.values(),
                    *observation.program.outputs.values(),
                )
            ]
            near = [
                size
                for shape in shapes
                for size in shape
                if start - _LEAD <= size <= start and size > 1
            ]
            if near and len(family.numbers) == 1 and not family.models:
                model = self._guessed(observation, {Counter(near).most_common(1)[0][0]: ladder})
                if model is not None and (padding := model.padding_for(observation)) is not None:
                    family.models.append(model)
                    self.foreseen.append(padding)

    def padded(self, region: Region, graph: Graph, program: Program) -> Padding | Program:
        """How to pad a new region, or else its exact program, which may remark on why."""
        is_wanted = self.is_automatic or self._ladders
        if not is_wanted or not program.nodes or program.has_effect:
            return program
        try:
            return self._choose(region, graph, program)
        except Exception as error:
            # Padding only saves compiles, so no program is lost over it.
            return replace(program, remark=f"{UNEXPLAINED}: {error!r}")

    def _choose(self, region: Region, graph: Graph, program: Program) -> Padding | Program:
        observation = self._observe(region, graph, program)
        family = self._families.get(observation.structure) or _Family()
        hints = self._hints(observation)
        models = (each for each in family.models if each.is_declared or self.is_automatic)
        model = next((each for each in models if each.rules.solve(observation.numbers)), None)
        if model is None and (model := self._new_model(family, observation, hints)) is not None:
            family.models.appendleft(model)
        if not any(np.array_equal(each, observation.numbers) for each in family.numbers):
            family.numbers.append(observation.numbers)
        self._families.put(
            observation.structure, family, 256 + observation.numbers.size * len(family.numbers)
        )
        if model is None:
            self._lone.append((family, observation))
            if self.is_automatic and _evidence(family, observation):
                program = replace(program, remark="too many sizes vary independently to be bounded")
            return program
        return model.padding_for(observation) or replace(program, remark=model.refusal)

    def is_current(self, padding: Padding) -> bool:
        return padding.is_current() and (padding.model.is_declared or self.is_automatic)

    def note_launch(self, region: Region, padding: Padding, may_compile: bool) -> None:
        """Retires the padding if its shape has settled, or deserves a tighter bound."""
        self._makers.put(region.first, padding)
        family = self._families.get(padding.structure)
        if family is None or padding.model.is_declared or not may_compile:
            return
        padding.note_launch()
        enough, window = _SETTLED[len(padding.program.nodes) == 1]
        family.launches.append(region.fingerprint)
        family.counts[region.fingerprint] += 1
        if len(family.launches) > window:
            oldest = family.launches.popleft()
            family.counts[oldest] -= 1
            if not family.counts[oldest]:
                del family.counts[oldest]
        padding.has_settled = family.counts[region.fingerprint] >= enough


size_policy = SizePolicy()


def declare(size: int, bound: int | None) -> None:
    """Say that a length of what is about to be recorded varies, up to `bound` if that is known."""
    size_policy.declare(size, bound)
