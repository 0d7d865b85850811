"""Plans for new sizes, from a plan that was made for others.

A *family* is the calls of one op that have the same miniature: their sizes are equal and ordered
in the same way, those up to 3 are the very same, and their strides lie alike. The CPU accepts all
or none of them, and lays out their results alike. Planning is traced once on a family's sizes, and
the trace then serves any signature that takes the same branches. A call that does not, as no bad
call does, is planned from scratch.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import pairwise
from typing import Any

from deferfuse.errors import user_line
from deferfuse.graph.arrays import ArrayType, Sizes, View, dense_order, memory_order
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.region import unpack
from deferfuse.graph.traces import Repeater, Trace, Traced, first_answer, value_of
from deferfuse.ops.registry import Shapes
from deferfuse.record.call import Call
from deferfuse.record.operators import Operator, tensors_in
from deferfuse.record.planning.inference import copies_sizes, is_elementwise
from deferfuse.record.planning.planner import CallPlan, Symbols, assemble
from deferfuse.record.planning.result_sizes import RULES, WINDOWS
from deferfuse.record.planning.signatures import TensorWords, places_in
from deferfuse.record.planning.stand_ins import StandIn
from deferfuse.record.planning.steps import Builder, Given, flatten
from deferfuse.record.planning.trials import KEPT_SIZE, Geometry, Outcome, Trial

# The sizes of the miniature that a family is checked on. None is the product of others.
_PRIMES = (5, 7, 11, 13, 17, 19, 23)
_MOST_TENSORS = 32
_LARGEST_RESULT = 2**36  # beyond it, counts may overflow
_MOST_FAMILIES = 48  # of one op and length of signature
_MOST_OUTLINES = 2**13
# Tracing costs as much as a few plans, and the sizes of most calls never change.
_CALLS_TO_TRACE = 2


class _NoFamily(Exception):
    """The call's plan serves only its own sizes."""


def may_have_family(operator: Operator) -> bool:
    has_rule = operator.op in RULES or copies_sizes(operator)
    # The signature does not tell how such an argument compares with a size.
    hides_a_size = any(operator.varying[index] for index in operator.size_arguments)
    is_simple = not operator.maps_over_lists and not hides_a_size
    return operator.lowering is not None and has_rule and is_simple


def _takes_any_order(operator: Operator) -> bool:
    """Whether the CPU cares only that sizes are equal, and not which is the larger."""
    return operator.op in WINDOWS or is_elementwise(operator) or "batch_norm" in operator.name


def _note_comparison(first: Any, second: Any) -> bool:
    return first == second or first < second


class _TracedCall:
    """A call's symbols, with traced sizes. Making it notes all that its miniature depends on."""

    def __init__(self, call: StandIn, words: Sequence[int], places: list[Any]) -> None:
        self.trace, self._operator = Trace(words), call.operator
        self._sizes: dict[int, Any] = {}  # by value
        self.bases = list(call.bases)
        self.views: list[View] = []
        self.symbols = copy(plain := Symbols(call, runtime_numbers=True))
        sized = set(call.operator.size_arguments)
        if call.operator.op in WINDOWS:
            sized = {index for index in sized if call.operator.names[index].endswith("_sizes")}
        elif call.operator.op in RULES:
            sized.update(call.operator.static_numbers)
        self.values = [
            self._converted(value, place, index in sized and call.operator.names[index] != "dim")
            for index, (value, place) in enumerate(zip(plain.values, places, strict=True))
        ]
        self.symbols.values = [self._given(value) for value in self.values]
        if not _takes_any_order(call.operator):
            self._note_order()

    def _size(self, position: int) -> Any:
        size = self.trace.input(position, KEPT_SIZE + 1)
        first = self._sizes.setdefault(value_of(size), size)
        return first if first == size else size

    def _converted(self, value: Any, place: Any, is_size: bool) -> Any:
        if isinstance(value, list):
            pairs = zip(value, place, strict=True)
            return [self._converted(item, at, is_size) for item, at in pairs]
        if isinstance(value, View):
            return self._view(value, place)
        return self._size(place) if is_size and type(value) is int else value

    def _given(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._given(item) for item in value]
        return Given(value) if isinstance(value, Traced) else value

    def _view(self, view: View, place: TensorWords) -> View:
        shape = tuple(map(self._size, place.shape))
        strides = [self.trace.input(at, 2) for at in place.strides]
        reach, order = 1, memory_order(view.strides)[::-1]
        for inner, outer in pairwise(order):
            _note_comparison(strides[inner], strides[outer])
        for axis in sorted(order, key=lambda axis: (view.strides[axis], view.shape[axis] > 1)):
            if strides[axis] == reach:
                strides[axis] = reach
            elif strides[axis] < reach and strides[axis] and shape[axis] > 1:
                raise _NoFamily
            if strides[axis] and shape[axis] > 1:
                reach = strides[axis] * shape[axis]
        sizes = (self.trace.input(at, 2) for at in place.base)
        base = ArrayType(tuple(sizes), self.bases[view.storage].dtype)
        self.bases[view.storage] = base
        self.views.append(view := replace(view, shape=shape, strides=tuple(strides)))
        view.covers(base)  # which gave it an offset slot, or none
        return view

    def _note_order(self) -> None:
        sizes = [self._sizes[value] for value in sorted(self._sizes)]
        for smaller, larger in pairwise(sizes):
            _note_comparison(smaller, larger)
        numbers = flatten([self.values[index] for index in self._operator.static_numbers])
        for number in {abs(each) for each in numbers if type(each) is int}:
            for size in sizes:
                _note_comparison(size, number)
        if Shapes.GROUPED_HEADS in self._operator.spec.shapes:
            named = self._operator.named(self.values)
            _note_comparison(named["query"].shape[1] % named["key"].shape[1], 0)

    def _strides(self, result: Geometry, shape: Sizes) -> Sizes:
        """Those of a dense result. An axis of size 1 may have the stride of an argument's."""
        if (order := dense_order(result.shape, result.strides)) is None:
            raise _NoFamily
        known, reach = {1: 1}, 1
        for axis in reversed(order):
            reach *= shape[axis]
            known[value_of(reach)] = reach
        axes = (axis for view in self.views for axis in zip(view.shape, view.strides, strict=True))
        lone = [stride for size, stride in axes if size == 1]
        known = {value_of(stride): stride for stride in lone} | known
        for size, stride in zip(shape, result.strides, strict=True):
            for other in lone if size == 1 else ():
                _note_comparison(other, known[stride])
        return tuple(known[stride] for stride in result.strides)

    def result(self, part: Any, place: int) -> Any:
        if not isinstance(part, Geometry):
            return part and [self.result(item, place) for item in part]
        if place and part.shape == (0,):
            return part  # statistics that only training has
        if (rule := RULES.get(self._operator.op)) is not None:
            shape = rule(self._operator.named(self.values))
            shape = shape[place] if isinstance(shape, list) else shape
        else:
            shape = tuple(size if size <= KEPT_SIZE else self._sizes[size] for size in part.shape)
        if shape is None or not 0 < math.prod(shape) < _LARGEST_RESULT:
            raise _NoFamily
        return Geometry(part.dtype, shape, self._strides(part, shape))


def _check_miniature(call: StandIn, outcome: Outcome) -> None:
    """The sizes of one call may fit by chance, as a weight of 2 by 2 fits 4 channels."""
    numbers = [each for each in tensors_in(call.values) if not each.is_meta]
    trial = Trial(call.operator, call.values, numbers, _PRIMES)
    small = trial.on_cpu(miniature=True)
    for full, part in zip(flatten(outcome.results), flatten(small.results), strict=True):
        is_copied = full is not None and call.operator.op not in RULES
        if is_copied and tuple(map(trial.scale(0).shrink, full.shape)) != part.shape:
            raise _NoFamily


def _trace(call: StandIn, words: Sequence[int], places: list[Any], made: CallPlan) -> Repeater:
    assert made.outcome is not None
    operator, traced = call.operator, _TracedCall(call, words, places)
    results = [
        traced.result(part, place) if operator.returned[place] is None else None
        for place, part in enumerate(made.outcome.results)
    ]
    if operator.op not in WINDOWS:
        _check_miniature(call, made.outcome)
    builder, values = Builder(traced.bases), traced.symbols.values
    results = builder.allocate_results(operator, values, Outcome(results, []))
    builder.add(operator, values, results, operator.mutated(call.values))
    general = assemble(call, traced.symbols, builder, results)
    plan = general.plan
    parts = plan.numbers, plan.describe()[1], plan.result_bytes, general.written, general.fresh
    repeater = traced.trace.repeater((replace(made, native=None, outcome=None), *parts))
    expected = (
        made.plan.numbers,
        made.plan.describe()[1],
        made.plan.result_bytes,
        made.written,
        made.fresh,
    )
    if plan.pattern != made.plan.pattern or repeater(words)[1:] != expected:
        raise _NoFamily
    return repeater


def _outline(words: Sequence[int], places: list[Any], is_ordered: bool) -> int:
    """Tells most families apart, and is equal within one."""
    outline = list(words)
    positions: list[int] = []
    for place in flatten(places):
        if isinstance(place, TensorWords):
            positions += place.shape
            for at in (*place.base, *place.strides):
                outline[at] = min(words[at], 2)
        elif place is not None:
            positions.append(place)
    sizes = sorted({words[at] for at in positions})
    for at in positions:
        if words[at] > KEPT_SIZE:
            outline[at] = KEPT_SIZE + 1 + sizes.index(words[at]) * is_ordered
    return hash(tuple(outline))


class Families:
    def __init__(self) -> None:
        self._repeaters: dict[tuple[Operator, int], list[Repeater]] = {}
        # The calls that were planned from scratch, by outline. Plain dicts need no lock.
        self._misses: dict[int, int] = {}

    def clear(self) -> None:
        self._repeaters.clear()
        self._misses.clear()

    def derive(self, call: Call, signature: bytes) -> CallPlan | None:
        operator, values = call.operator, call.values
        repeaters = self._repeaters.get((operator, len(signature)))
        if not repeaters or (answer := first_answer(repeaters, unpack(signature))) is None:
            return None
        accepts = operator.spec.accepts
        if accepts is not None and not accepts(operator.named(values)):
            return None
        model, numbers, dimensions, result_bytes, written, fresh = answer
        plan = model.plan.resized(numbers, fingerprint(dimensions), user_line())
        plan.result_bytes = result_bytes
        parts = model.offsets, written, fresh, model.slots, model.returns
        return CallPlan(plan, *parts, repeatable=True)

    def note(self, call: StandIn, signature: bytes, made: CallPlan) -> None:
        """Learn from a plan that was made from scratch."""
        operator, words = call.operator, unpack(signature)
        if made.outcome is None or not may_have_family(operator):
            return
        if len(call.tensors) > _MOST_TENSORS or (places := places_in(words, operator)) is None:
            return
        if len(self._misses) >= _MOST_OUTLINES:
            self._misses.clear()
        outline = _outline(words, places, not _takes_any_order(operator))
        misses = self._misses[outline] = self._misses.get(outline, 0) + 1
        # One outline may hold several families, or none. Trying is then ever rarer.
        if misses < _CALLS_TO_TRACE or (misses > 2 * _CALLS_TO_TRACE and misses.bit_count() > 1):
            return
        try:
            repeater = _trace(call, words, places, made)
        # A family only saves time, so no call fails for the lack of one.
        except Exception:
            return
        repeaters = self._repeaters.setdefault((operator, len(signature)), [])
        repeaters[:] = repeater, *repeaters[: _MOST_FAMILIES - 1]
