"""A model of how one family's sizes vary, and how each of its regions is padded."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from deferfuse.backends.pjrt import client
from deferfuse.graph.arrays import ArrayType, Sizes
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.program import Program
from deferfuse.graph.region import Graph, Region, pack
from deferfuse.liveness.analysis import donations_between
from deferfuse.numerics.sizes import is_symbolic
from deferfuse.shapes import symbols
from deferfuse.shapes.bounds import Bounds
from deferfuse.shapes.forms import Form, Role
from deferfuse.shapes.ladder import FIXED, Cost, Ladder, tight
from deferfuse.shapes.padded.tracing import Unboundable, symbolic_values
from deferfuse.shapes.rules import SLACK, SizeRules

# Padding is worth a tighter bound only in a program whose varying work takes this many seconds.
_COSTLY = 5e-4
# And only if this share of it varies. An optimizer makes many bytes, and takes little time.
_LEAST_SHARE = 1 / 8
# If an op cannot serve the very shortest lengths, it is next tried from this one up.
_SHORT = 8
# Bounds that exist serve smaller sizes if they hold at most this much more, or this little in all.
_MOST_WASTE, _CHEAP_BYTES = 4, 2**22
# A size that has not come among this many is too rare to be worth bounds of its own.
_COMMON_SIZES, _MOST_RARE_WASTE = 24, 64
# A launch of this much may waste more: a bound for each rare small size would compile ever later.
_HARMLESS_BYTES = 2**26
_COST_OF_MASKS = 1 / 8  # as a share of the work


@dataclass
class Observation:
    """A program at one size."""

    region: Region
    graph: Graph
    program: Program
    forms_of: Callable[[Program], Sequence[Form]]
    structure: int
    roles: np.ndarray
    numbers: np.ndarray

    @cached_property
    def forms(self) -> Sequence[Form]:
        """Only a new bound or a new model needs them."""
        return self.forms_of(self.program)


@dataclass(frozen=True)
class _Layout:
    """What all sizes under one set of bounds share."""

    bounds: Bounds
    inputs: list[ArrayType]
    outputs: list[ArrayType]
    donations: dict[int, int]
    dimensions: int
    moved: int  # the bytes that it takes and makes


def _waste(highest: Sizes, needed: Sizes) -> float:
    """Few arrays have more than two varying axes."""
    return math.prod(sorted(map(operator.truediv, highest, needed))[-2:])


def _bytes_made(program: Program) -> int:
    return sum([node.plan.result_bytes for node in program.nodes])


class Model:
    def __init__(
        self,
        rules: SizeRules,
        observed: Sequence[np.ndarray],
        hints: dict[int, Ladder],
        declared: dict[int, Ladder],
    ) -> None:
        """`hints` are by length, and `declared` by the position of a number, which is surer."""
        self.rules = rules
        self.refusal = ""
        self._ladders: list[Ladder] = []
        self._margins: list[int] = []  # how far each symbol is beyond the length that was declared
        self._smallest = []
        lowest = []
        for symbol in rules.symbols:
            sizes = [int(numbers[rules.witnesses[symbol]]) for numbers in observed]
            shifts = rules.shifts_of(symbol)
            ladders = [
                (shift, hints[sizes[0] + shift]) for shift in shifts if sizes[0] + shift in hints
            ]
            ladders[:0] = [
                (shift, each)
                for position, each in declared.items()
                if (shift := rules.shift_at(position, symbol)) is not None
            ]
            is_one_of_many = len(rules.symbols) > 2 or FIXED in hints.values()
            shift, ladder = next(
                (each for each in ladders if each[0] <= 0),
                (0, FIXED if is_one_of_many else Ladder()),
            )
            self._ladders.append(ladder)
            self._margins.append(-shift if ladder.declared else 0)
            if not ladder.declared and len(sizes) > 1:
                # A few sizes do not show the largest. Costly bounds are tightened later.
                ladder.bound_for(max(sizes) + max(sizes) // 4)
            self._smallest.append(min(sizes))
            lowest.append(2 - min(shifts, default=0))
        self._lowest = tuple(lowest)
        self._retries = 2
        self._largest = [
            max(int(each[rules.witnesses[at]]) for each in observed) for at in rules.symbols
        ]
        self._shared: list[Sizes] = []
        self._served = 0
        self.share = 0.0  # of its programs' work that varies, once one has been padded
        self._layouts: dict[tuple[Sizes, Sizes], _Layout] = {}

    @property
    def is_declared(self) -> bool:
        return bool(self._ladders) and all(ladder.declared for ladder in self._ladders)

    @property
    def ladders(self) -> dict[int, Ladder]:
        """By the position of each symbol among a program's numbers."""
        return dict(zip(self.rules.witnesses.values(), self._ladders, strict=False))

    def start_of_growth(self, observed: Sequence[np.ndarray]) -> int | None:
        """If each run appends to what the last one made, as in generation: the first length."""
        for symbol, ladder in zip(self.rules.symbols, self._ladders, strict=True):
            sizes = [int(numbers[self.rules.witnesses[symbol]]) for numbers in observed]
            steps = set(np.diff(sizes).tolist())
            shifts = self.rules.shifts_of(symbol)
            if len(steps) == 1 and -SLACK <= min(steps) < 0 and min(steps) in shifts:
                ladder.expect_growth()
                return sizes[-1] + min(steps)
        return None

    def rungs(self, sizes: Sequence[int]) -> tuple[Sizes, Sizes]:
        """The lowest value of each symbol, and the bound that its ladder has for these sizes."""
        ladders = zip(self._ladders, sizes, self._margins, strict=False)
        return self._lowest, tuple(
            each.bound_for(size - margin) + margin for each, size, margin in ladders
        )

    def _highest(self, sizes: Sequence[int], made: int) -> Sizes:
        """The rungs of several symbols have too many combinations to compile each."""
        needed = self.rungs(sizes)[1]
        is_alone = len(needed) < 2 and FIXED not in self._ladders
        if is_alone or any(each.declared for each in self._ladders):
            return needed
        tolerance = max(_MOST_WASTE / self.share, _CHEAP_BYTES / max(made * self.share, 1))
        self._served += 1

        def serves(highest: Sizes, tolerance: float = tolerance) -> bool:
            return all(map(operator.ge, highest, sizes)) and _waste(highest, needed) <= tolerance

        most = max(tolerance, _MOST_RARE_WASTE) if self._served > _COMMON_SIZES else tolerance
        if not any(serves(each, most) for each in self._shared):
            self._largest = list(map(max, self._largest, sizes))
            choices = [self._largest, list(sizes)]
            # Many sizes are mostly those of alike things, such as the rows of a batch.
            if len(needed) > 2 and tolerance > _MOST_WASTE:
                choices.insert(0, [max(self._largest)] * len(needed))
            # Some room, since a size near its bound will soon be over it.
            roomy = (self.rungs([size + size // 8 for size in each])[1] for each in choices)
            self._shared.append(next(filter(serves, roomy), needed))
        fitting = (each for each in self._shared if serves(each, most))
        return min(fitting, key=partial(_waste, needed=needed))

    def refuse(self, padding: "Padding", error: Exception) -> None:
        """An op may only need to know that a length is not tiny, as the top five of it do."""
        if padding.limits[0] == self._lowest:
            pairs = list(zip(self._lowest, self._smallest, strict=True))
            modest = tuple(max(low, min(seen, _SHORT)) for low, seen in pairs)
            if self._retries and self._lowest != tuple(self._smallest):
                self._retries -= 1
                self._lowest = modest if modest != self._lowest else tuple(self._smallest)
            else:
                is_named = isinstance(error, Unboundable)
                self.refusal = (
                    str(error) if is_named else f"it could not be compiled padded: {error}"
                )

    def _layout(self, observation: Observation, limits: tuple[Sizes, Sizes]) -> _Layout:
        bounds, program = Bounds(self.rules, *limits, observation.forms), observation.program
        highest = {name: high for name, (_, high) in bounds.ranges.items()}
        values = [
            symbols.padded(each, highest) if is_symbolic(each) else 0
            for each in symbolic_values(replace(program, bounds=bounds))
        ]
        types = bounds.edges(program, values)
        inputs, outputs = (
            {each: types[each] for each in edge} for edge in (program.inputs, program.outputs)
        )
        donations = donations_between(program.nodes, inputs, outputs, observation.graph.consumed)
        dimensions = fingerprint((self.rules.description(), limits, donations))
        forms = zip(bounds.forms, bounds.numbers_by_node(values), strict=True)
        made = [(form.storage_types(numbers), form.plan.results) for form, numbers in forms]
        moved = sum(each.nbytes for each in inputs.values())
        moved += sum(storages[at].nbytes for storages, results in made for at in results)
        return _Layout(
            bounds, [*inputs.values()], [*outputs.values()], donations, dimensions, moved
        )

    def _varying_share(self, observation: Observation) -> float:
        varies = (self.rules.positions >= 0) & (observation.roles == Role.LENGTH)
        starts = np.cumsum([len(form.outline.numbers) for form in observation.forms])
        nodes = zip(observation.program.nodes, np.split(varies, starts), strict=False)
        made = sum(node.plan.result_bytes for node, numbers in nodes if numbers.any())
        return max(made / max(_bytes_made(observation.program), 1), 1 / _MOST_RARE_WASTE)

    def padding_for(
        self, observation: Observation, sizes: list[int] | None = None
    ) -> "Padding | None":
        """`sizes` are what the rules solve its numbers to, if that is known."""
        sizes = sizes or self.rules.solve(observation.numbers)
        if self.refusal or sizes is None:
            return None
        self._smallest = list(map(min, self._smallest, sizes))
        self._lowest = tuple(map(min, self._lowest, sizes))
        if not self.share:
            backend, plans = client.planning_backend(), [n.plan for n in observation.program.nodes]
            self.share, self._first_sizes = self._varying_share(observation), sizes
            self._work = backend.seconds_for(plans) * self.share
            self._compiling = backend.seconds_to_compile(plans)
        made = _bytes_made(observation.program)
        moved = made + sum([each.nbytes for each in observation.program.inputs.values()])
        for highest in self._choices(sizes, made):
            if (limits := (self._lowest, highest)) not in self._layouts:
                self._layouts[limits] = self._layout(observation, limits)
            layout = self._layouts[limits]
            if self.is_declared or layout.moved <= max(_MOST_WASTE * moved, _HARMLESS_BYTES):
                return Padding(self, observation, sizes, limits, layout)
        return None

    def tighter_paddings(self, observation: Observation, sizes: list[int]) -> Iterator["Padding"]:
        """For the bounds that have just paid, so that they are compiled side by side."""
        for rung in self._ladders[0].tightened if len(self._ladders) == 1 else ():
            if (limits := (self._lowest, (rung,))) not in self._layouts:
                self._layouts[limits] = self._layout(observation, limits)
                yield Padding(self, observation, sizes, limits, self._layouts[limits])

    def _choices(self, sizes: Sequence[int], made: int) -> Iterator[Sizes]:
        """Bounds for these sizes, from those most likely to be compiled already to the tightest."""
        yield self._highest(sizes, made)
        yield (rungs := self.rungs(sizes)[1])
        yield from [each for _, each in self._layouts if all(map(operator.ge, each, sizes))]
        for bound_for in (FIXED.bound_for, tight):
            yield tuple(map(min, rungs, map(bound_for, sizes)))

    def lengths(self, sizes: Sequence[int]) -> dict[int, Ladder]:
        """The lengths that follow a symbol closely."""
        return {
            size + shift: ladder
            for symbol, size, ladder in zip(self.rules.symbols, sizes, self._ladders, strict=False)
            for shift in self.rules.shifts_of(symbol)
        }

    def note_launch(self, sizes: Sequence[int], stretch: float) -> tuple[float, float]:
        work = self._work * math.prod(map(operator.truediv, sizes[:1], self._first_sizes))
        # Tighter bounds for several sizes would be too many, and for an augmentation no gain.
        if len(self._ladders) == 1 and self.share >= _LEAST_SHARE and work * stretch >= _COSTLY:
            cost = Cost(work / sizes[0], self._compiling)
            self._ladders[0].note_costly_launch(sizes[0], id(self), cost)
        wasted = work * (stretch - 1 + _COST_OF_MASKS)
        return wasted + client.planning_backend().piece_seconds, self._compiling


class PaddedResults:
    """What later regions need to know of a launch. Thousands are kept, so it holds no nodes."""

    __slots__ = ("_by_shape", "_model", "_sizes", "true_shapes")

    def __init__(self, model: Model, sizes: list[int], true_shapes: dict[int, Sizes]) -> None:
        self._model, self._sizes, self.true_shapes = model, sizes, true_shapes
        self._by_shape: dict[Sizes, dict[int, Ladder]] = {}

    def lengths_of(self, place: int) -> dict[int, Ladder]:
        """The varying lengths of one result."""
        if (shape := self.true_shapes.get(place)) is None:
            return {}
        if shape not in self._by_shape:
            lengths = self._model.lengths(self._sizes).items()
            self._by_shape[shape] = {
                size: each for size, each in lengths if any(at % size == 0 for at in shape)
            }
        return self._by_shape[shape]


class Padding:
    """How one region runs padded. The inputs and outputs of `program` have their padded types."""

    def __init__(
        self,
        model: Model,
        observation: Observation,
        sizes: list[int],
        limits: tuple[Sizes, Sizes],
        layout: _Layout,
    ) -> None:
        self.exact = exact = observation.program
        self.region, self.graph = observation.region, observation.graph
        self.program = replace(
            exact,
            inputs=dict(zip(exact.inputs, layout.inputs, strict=True)),
            outputs=dict(zip(exact.outputs, layout.outputs, strict=True)),
            donations=layout.donations,
            bounds=layout.bounds,
        )
        # The first two parts of its key.
        self.structure = observation.structure
        self.dimensions = fingerprint((layout.dimensions, exact.options))
        self.model, self.limits, self.sizes = model, limits, sizes
        self.has_settled = False
        self.words = pack(sizes)
        # The true shape of each padded result, by its place among the live values.
        self.true_shapes = {
            place: exact.outputs[value].shape
            for place, value in enumerate(self.graph.live)
            if exact.outputs[value].shape != self.program.outputs[value].shape
        }
        self.results = PaddedResults(model, sizes, self.true_shapes)
        self._stretch = max(map(operator.truediv, limits[1], sizes), default=1)
        self._rungs = model.rungs(sizes)

    def is_current(self) -> bool:
        is_retired = self.has_settled or self.model.refusal
        return not is_retired and self.model.rungs(self.sizes) == self._rungs

    def note_launch(self) -> tuple[float, float]:
        """Returns the seconds that the padding wastes, and those of an exact compile."""
        return self.model.note_launch(self.sizes, self._stretch)
