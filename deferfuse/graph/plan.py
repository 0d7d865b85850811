"""A plan: what one op call means, as steps over the storages that it touches."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from deferfuse.graph.arrays import ArrayType, Sizes, View
from deferfuse.graph.fingerprint import fingerprint

SEED_WORDS = 4
# What an op is worth towards a launch. Elementwise ops on whole tensors fuse into one kernel.
LIGHT, HEAVY = 1, 8
# Sets the hashes of a plan without its checks apart from those of the plan.
_UNCHECKED = 0x2545F4914F6CDD1D
# What holds a plan's `numbers`, in their order.
_SIZED = "storages", "result_types", "offset_views", "steps"


class SlotKind(enum.IntEnum):
    INTEGER = 0
    FLOAT = 1
    REAL = 2
    IMAGINARY = 3


@dataclass(frozen=True, slots=True)
class Slot:
    """One word that each call copies from a number among its arguments."""

    argument: int
    item: int  # the position in a list argument, or -1
    kind: SlotKind
    dtype: np.dtype


@dataclass(frozen=True, slots=True)
class Number:
    """A run-time number: one slot, or two when it is complex."""

    slots: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True, slots=True)
class Constant:
    """An array that is part of the program."""

    data: bytes
    type: ArrayType


@dataclass(frozen=True, slots=True)
class Size:
    """A size argument. It belongs to the dimensions, not to the template."""

    value: int
    is_position: bool = False  # it decides no shape, and so may be any number at run time


class Rule(Protocol):
    """What a plan needs to know of a lowering."""

    @property
    def name(self) -> str: ...
    @property
    def weight(self) -> int: ...
    @property
    def effect(self) -> bool: ...
    @property
    def needs(self) -> frozenset[str]: ...
    @property
    def per_item(self) -> bool: ...
    @property
    def reuses_operands(self) -> bool: ...
    @property
    def unfolds(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a lowering. Arguments are views, the classes above, lists or static values."""

    rule: Rule
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    destinations: tuple[View | None, ...]
    # For an elementwise op: the dtype that its operands meet in, and the one that it computes in.
    promotion: tuple[np.dtype, np.dtype] | None = None
    op: Any = None  # the overload that the rule lowers here, by which the host can run the step

    def parts(self) -> Iterator[Any]:
        """Its arguments, with the items of a list in the list's place."""
        for argument in (*self.arguments, *self.keywords.values()):
            yield from argument if isinstance(argument, list) else (argument,)

    def sources(self) -> list[View]:
        return [part for part in self.parts() if isinstance(part, View)]

    def views(self) -> list[View]:
        return [*self.sources(), *filter(None, self.destinations)]

    def mapped(self, function: Callable[[Any], Any]) -> "Step":
        """Apply `function` to each of its parts, then to each destination."""

        def apply(part: Any) -> Any:
            return [apply(item) for item in part] if isinstance(part, list) else function(part)

        arguments = tuple(map(apply, self.arguments))
        keywords = {name: apply(part) for name, part in self.keywords.items()}
        destinations = tuple(map(function, self.destinations))
        return Step(self.rule, arguments, keywords, destinations, self.promotion, self.op)


def _unfolded_bytes(step: Step) -> int:
    """The most that a convolution's library may take: an image for each place in the window."""
    views = [view for view in step.views() if len(view.shape) > 2]
    window = min((math.prod(view.shape[2:]) for view in views), default=0)
    return window * max((view.type.nbytes for view in views), default=0)


_Maker = Callable[[Sizes], Any]


def _maker(part: Any, found: list[int]) -> _Maker:
    """Add the part's sizes, strides and offsets to `found`. The result makes it with others."""
    start = len(found)
    match part:
        case View(storage, dtype, shape, strides, offset, slot, conjugate, negative):
            found += *shape, *strides, offset
            middle, end = start + len(shape), len(found) - 1
            return lambda new: View(
                storage,
                dtype,
                new[start:middle],
                new[middle:end],
                new[end],
                slot,
                conjugate,
                negative,
            )
        case ArrayType(shape, dtype):
            found += shape
            end = len(found)
            return lambda new: ArrayType(new[start:end], dtype)
        case Size(value, is_position):
            found.append(value)
            return lambda new: Size(new[start], is_position)
        case list() | tuple():
            kind, makers = type(part), [_maker(item, found) for item in part]
            if len(found) > start:
                return lambda new: kind([make(new) for make in makers])
        case Step(rule, arguments, keywords, destinations, promotion, op):
            given, names = _maker(arguments, found), [*keywords]
            named, written = _maker([*keywords.values()], found), _maker(destinations, found)
            return lambda new: Step(
                rule,
                given(new),
                dict(zip(names, named(new), strict=True)),
                written(new),
                promotion,
                op,
            )
    return lambda new: part


def _sized(name: str) -> Any:
    """A resized plan makes such a part when it is needed. A padded executable needs few."""
    return cached_property(lambda plan: plan._makers[name](plan.numbers))


def _split(value: Any, dimensions: list[Any], layout: list[int | None]) -> Any:
    """Return the shapeless part of a step's argument. Add its sizes to `dimensions`, and to
    `layout` what else is needed to read them."""
    match value:
        case View():
            # The stride of an axis of size 1 is arbitrary.
            strides = [
                stride * (size > 1) for size, stride in zip(value.shape, value.strides, strict=True)
            ]
            dimensions += *value.shape, *strides, value.offset
            layout.append(value.offset_slot)
            return (
                "view",
                value.storage,
                value.dtype.name,
                len(value.shape),
                value.conjugate,
                value.negative,
            )
        case ArrayType():
            dimensions += value.shape
            layout.append(value.ndim)
            return "type", value.dtype.name
        case Size():
            dimensions.append(value.value)
            return "size"
        case Number():
            return "number", value.slots, value.dtype.name
        case Constant():
            return "constant", value.data, _split(value.type, dimensions, layout)
        case list() | tuple():
            return [_split(item, dimensions, layout) for item in value]
        case np.dtype():
            return "dtype", value.name
    return value


class Plan:
    """A pure function from the values of some storages to new values.

    Storages are numbered: first the call's operands, then those that the plan makes. The plan's
    results are the operands that it writes, then the `fresh` storages that the call returns.
    """

    storages: tuple[ArrayType, ...] = _sized("storages")
    result_types: tuple[ArrayType, ...] = _sized("result_types")
    offset_views: tuple[View, ...] = _sized("offset_views")
    steps: tuple[Step, ...] = _sized("steps")
    with_checks: "Plan | None" = None  # if it is what `without_checks` made of that one

    def __init__(
        self,
        name: str,
        storages: tuple[ArrayType, ...],
        operand_count: int,
        steps: tuple[Step, ...],
        fresh: tuple[int, ...],
        slots: tuple[Slot, ...],
        offset_views: tuple[View, ...],
        line: str,
    ) -> None:
        self.name = name
        self.storages = storages
        self.steps = steps
        self.slots = slots
        self.offset_views, self.offset_count = offset_views, len(offset_views)
        self.line = line  # where the plan was first needed
        self.random = any("seed" in step.rule.needs for step in steps)
        self.checked = any("require" in step.rule.needs for step in steps)
        self.multiplies = any("precision" in step.rule.needs for step in steps)
        self.workspace = sum(_unfolded_bytes(step) for step in steps if step.rule.unfolds)
        self.reuses_operands = any(step.rule.reuses_operands for step in steps)
        self.has_effect = any(step.rule.effect for step in steps)
        self.step_count = sum(len(step.arguments[0]) if step.rule.per_item else 1 for step in steps)
        # Whether it can be taken apart by the items of its lists. A draw depends on its position.
        over_lists = name.startswith("_foreach_") or any(step.rule.per_item for step in steps)
        self.has_items = over_lists and not self.random and not self.has_effect
        self.word_count = len(slots) + SEED_WORDS * self.random
        weights = (step.rule.weight for step in steps)
        self.weight = HEAVY if offset_views else max(weights, default=LIGHT)
        self._follow_data(operand_count, fresh)
        self._hash()

    def _follow_data(self, operand_count: int, fresh: tuple[int, ...]) -> None:
        types = list(self.storages)
        sources = [{storage} if storage < operand_count else set() for storage in range(len(types))]
        reads: set[int] = set()
        written: set[int] = set()
        for step in self.steps:
            used = set().union(*(sources[view.storage] for view in step.sources()))
            reads |= used
            for view in filter(None, step.destinations):
                kept = set() if view.covers(types[view.storage]) else sources[view.storage]
                reads |= kept
                sources[view.storage] = used | kept
                types[view.storage] = view.base_after_write(types[view.storage])
                written.add(view.storage)
        self.writes = tuple(sorted(storage for storage in written if storage < operand_count))
        # The operands whose old values are needed. A node is wired to them in this order.
        self.reads = tuple(sorted(reads))
        self.results = self.writes + fresh
        self.result_types = tuple(types[storage] for storage in self.results)
        position = {storage: index for index, storage in enumerate(self.reads)}
        # For each result, the reads that it depends on. A foreach op does not mix its tensors.
        self.flows = tuple(
            sorted(position[source] for source in sources[storage]) for storage in self.results
        )
        # For each result that updates a storage in place, the read that it replaces.
        self.replaces = tuple(position.get(storage) for storage in self.results)

    def describe(self) -> tuple[Any, list[Any]]:
        """What its `template` and its `dimensions` are the hashes of."""
        dimensions: list[Any] = []
        layout: list[int | None] = []
        steps = [
            (
                step.rule.name,
                step.arguments,
                list(step.keywords.items()),
                step.destinations,
                step.promotion,
            )
            for step in self.steps
        ]
        slots = [slot.dtype for slot in self.slots]
        template = _split((steps, self.storages, self.results, slots), dimensions, layout)
        return template, [fingerprint(layout), *dimensions]

    def _hash(self) -> None:
        template, dimensions = self.describe()
        self.template, self.dimensions = fingerprint(template), fingerprint(dimensions)
        # Kinds and names change no executable, but a launch packs words and names errors by them.
        kinds = [slot.kind is SlotKind.INTEGER for slot in self.slots]
        ranks = [dimensions[0], *(each.ndim for each in self.result_types)]
        ranks += (len(view.shape) for view in self.offset_views)
        # Plans with one `pattern` take the same place in a region, whatever their sizes.
        self.pattern = fingerprint((self.template, kinds, self.name, self.reads, self.flows, ranks))
        self.id = self.pattern ^ self.dimensions

    @property
    def unchecked_id(self) -> int:
        return self.id ^ _UNCHECKED * self.checked

    def without_checks(self) -> "Plan":
        """The plan of a call whose checks the host has seen pass, so that none is compiled."""
        if not self.checked:
            return self
        plan = copy(self)
        plan.checked, plan.id, plan.with_checks = False, self.unchecked_id, self
        plan.template, plan.pattern = self.template ^ _UNCHECKED, self.pattern ^ _UNCHECKED
        return plan

    @cached_property
    def result_bytes(self) -> int:
        return sum([each.nbytes for each in self.result_types])

    @cached_property
    def work(self) -> tuple[float, int]:
        """Roughly its FLOPs, and the bytes that it moves. It goes by whole storages."""
        if not self.multiplies:
            return 0, self.result_bytes
        # The three matrices of a product have each of its three sizes twice.
        largest = sorted([each.size for each in self.storages])[-3:]
        return 2 * math.sqrt(math.prod(largest)), sum([each.nbytes for each in self.storages])

    @cached_property
    def numbers(self) -> Sizes:
        """All its sizes, strides and offsets."""
        found: list[int] = []
        _maker([getattr(self, name) for name in _SIZED], found)
        return tuple(found)

    @cached_property
    def _makers(self) -> dict[str, _Maker]:
        found: list[int] = []
        return {name: _maker(getattr(self, name), found) for name in _SIZED}

    def resized(self, numbers: Sequence[Any], dimensions: int, line: str) -> "Plan":
        """This plan with other `numbers`. The caller knows that nothing else would differ."""
        plan, makers = object.__new__(Plan), self._makers
        own = plan.__dict__ = self.__dict__.copy()
        for name in (*_SIZED, "result_bytes", "work", "with_checks"):
            own.pop(name, None)
        plan.numbers, plan.dimensions, plan.line = tuple(numbers), dimensions, line
        plan.id, plan._makers = self.pattern ^ dimensions, makers
        return plan
