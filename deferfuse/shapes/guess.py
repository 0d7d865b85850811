"""Guesses what a program that was seen once would look like at another length.

Equal numbers are not enough to go by: a prompt of 12 tokens may meet 12 heads. So the length is
followed from the program's inputs, through its views and steps.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from deferfuse.graph.arrays import ArrayType, Sizes, dense_strides
from deferfuse.graph.plan import Size, Step
from deferfuse.graph.program import Program
from deferfuse.graph.region import Declared
from deferfuse.shapes.forms import Access, Form

# What each length grows by. Primes, so that no two lengths seem related.
_GROWTHS = (101, 211, 307, 401, 503, 601, 701, 809, 907, 1009, 1103, 1201)
# A length that slices off or appends this many elements is still the same length.
_NEAR = 2


class _Mark(NamedTuple):
    """A factor of a size, or of a storage, that varies."""

    unit: int  # the elements inside each of its steps
    length: int
    growth: int


Marks = tuple[_Mark, ...]
Operand = list[tuple[int, Marks]]  # the size and the marks of each axis


def _grown(size: int, marks: Marks) -> int:
    for mark in marks:
        size = size // mark.length * (mark.length + mark.growth)
    return size


def _along(size: int, stride: int, marks: Marks) -> Marks:
    """Those of a storage's marks that an axis of a view runs through."""
    found = []
    for unit, length, growth in marks if size > 1 and stride else ():
        if unit % stride == 0 and size * stride % (unit * length) == 0:
            found.append(_Mark(unit // stride, length, growth))
        elif unit == stride and abs(size - length) <= _NEAR:
            found.append(_Mark(1, size, growth))
    return tuple(found)


def _in_memory(strides: Sequence[int], labels: Sequence[Marks]) -> Marks:
    pairs = zip(strides, labels, strict=True)
    return tuple(mark._replace(unit=mark.unit * stride) for stride, each in pairs for mark in each)


def _row_major(shape: Sizes) -> Sizes:
    return dense_strides(shape, range(len(shape)))


def _begins_with(operand: Operand, shape: Sizes) -> bool:
    return tuple(size for size, _ in operand[: len(shape)]) == shape


class _Walk:
    def __init__(self, lengths: Collection[int], known: Mapping[int, int]) -> None:
        self.growths = dict(known)
        unused = cycle(_GROWTHS)
        for length in sorted(set(lengths) - known.keys()):
            # A multiple of another length is most often a batch of those, joined for a product.
            joined = (length // n * g for n, g in self.growths.items() if n > 4 and not length % n)
            self.growths[length] = self.growths.get(length - 1) or next(joined, 0) or next(unused)
        # Sizes that vary somewhere, for tensors that are made from numbers alone.
        self.sizes: dict[int, Marks] = {
            size: (_Mark(1, size, growth),) for size, growth in self.growths.items()
        }
        self.shapes: dict[Sizes, list[Marks]] = {}

    def of_input(self, shape: Sizes) -> Marks:
        labels = [self.sizes[size] if size in self.growths else () for size in shape]
        return _in_memory(_row_major(shape), labels)

    def between(self, shape: Sizes, other: Sizes) -> Marks:
        """The marks of a storage whose shape at the other lengths is known."""

        def marks(size: int, grown: int) -> Marks:
            factors = (each for each in self.sizes.values() if _grown(size, each) == grown)
            return next(factors, (_Mark(1, size, grown - size),)) if size != grown else ()

        return _in_memory(_row_major(shape), list(map(marks, shape, other)))

    def _near(self, size: int) -> Marks:
        near = [each for each in self.growths if abs(size - each) <= 1 < size]
        return self.sizes.get(size) or tuple(
            _Mark(1, size, self.growths[each]) for each in near[:1]
        )

    def _axes(self, shape: Sizes, strides: Sizes, marks: Marks, whole: Sizes) -> list[Marks]:
        """An axis also varies if it is a broadcast to the length, or that much of a longer one."""
        return [
            _along(size, stride, marks)
            or (self.sizes.get(size, ()) if not stride or not (marks or size in whole) else ())
            for size, stride in zip(shape, strides, strict=True)
        ]

    def _view(self, access: Access, marks: Marks) -> tuple[Access, list[Marks]]:
        units = _row_major(access.frame)
        frame = [_along(*each, marks) for each in zip(access.frame, units, strict=True)]
        cut = {
            count for count, size in zip(access.counts, access.frame, strict=True) if count < size
        }
        whole = tuple(set(access.shape + access.counts) - cut)
        strides = tuple(unit * step for unit, step in zip(units, access.steps, strict=False))
        counts = self._axes(access.counts, strides, marks, whole)
        labels = self._axes(access.shape, access.strides, marks, whole)
        starts = [start + bool(start and each) for start, each in zip(access.starts, frame)]  # noqa: B905
        grown = replace(
            access,
            shape=tuple(map(_grown, access.shape, labels)),
            frame=tuple(map(_grown, access.frame, frame)),
            counts=tuple(map(_grown, access.counts, counts)),
            starts=tuple(starts) or access.starts,
        )
        return grown, labels

    def _result_axis(self, shape: Sizes, place: int, operands: list[Operand]) -> Marks:
        """It varies as the operands' axes of its size do, those in its own place first."""
        size, axes = shape[place], [axis for operand in operands for axis in operand]
        aligned = [each[place] for each in operands if len(each) == len(shape)]
        leading = [each[place] for each in operands if _begins_with(each, shape)]
        growth = sum(_grown(*axis) - axis[0] for axis in aligned)
        joined = sum(other for other, _ in aligned)
        if len(aligned) > 1 and size == joined:
            return (_Mark(1, size, growth),) if growth else ()
        for pool in (aligned, leading, axes):
            if alike := [marks for other, marks in pool if other == size]:
                return max(alike, key=len)
        # Repeating multiplies a length, and padding adds to it.
        if growth and size > 1 and size >= joined - _NEAR:
            return aligned[0][1] if size % joined == 0 else (_Mark(1, size, growth),)
        is_fixed = any(operands) and not any(marks for _, marks in axes)
        return self.sizes.get(size, ()) if is_fixed else self._near(size)

    def _result(self, shape: Sizes, operands: list[Operand]) -> list[Marks]:
        if any(operands) or shape not in self.shapes:
            self.shapes[shape] = [
                self._result_axis(shape, at, operands) for at in range(len(shape))
            ]
        return self.shapes[shape]

    def step(self, step: Step, form: Form, storages: dict[int, Marks]) -> Step:
        operands = [
            list(zip(view.shape, self._view(view, storages.get(view.storage, ()))[1], strict=True))
            for view in step.sources()
            if isinstance(view, Access)
        ]
        for view in filter(None, step.destinations):
            if view.covers(form.storages[view.storage]) and view.storage not in storages:
                labels = self._result(view.shape, operands)
                storages[view.storage] = _in_memory(view.strides, labels)
                operands.append(list(zip(view.shape, labels, strict=True)))
        varying = {size: marks for operand in operands for size, marks in operand if marks}
        self.sizes.update(varying)
        self.shapes.update(
            (tuple(size for size, _ in each), [marks for _, marks in each]) for each in operands
        )

        def grow(part: Any) -> Any:
            match part:
                case Access():
                    return self._view(part, storages.get(part.storage, ()))[0]
                case ArrayType():
                    labels = self._result(part.shape, operands)
                    return ArrayType(tuple(map(_grown, part.shape, labels)), part.dtype)
                case Size():
                    return Size(_grown(part.value, varying.get(part.value, ())))
            return part

        return step.mapped(grow)

    def form(self, form: Form, storages: dict[int, Marks]) -> Form:
        steps = tuple(self.step(step, form, storages) for step in form.steps)
        types = []
        for number, base in enumerate(form.storages):
            marks = storages.setdefault(number, self.of_input(base.shape))
            axes = zip(base.shape, _row_major(base.shape), strict=True)
            shape = tuple(_grown(size, _along(size, unit, marks)) for size, unit in axes)
            types.append(ArrayType(shape, base.dtype))
        return Form(form.plan, tuple(types), steps)


def _guess(
    program: Program, forms: Sequence[Form], lengths: Collection[int], index: int
) -> np.ndarray:
    """Compiled graphs are taken as they are in their variant of this index."""
    declared = {each.lengths for node in program.nodes if node.variants for each in node.declared}
    walk = _Walk(lengths, {each[0]: each[1 + index] - each[0] for each in declared})
    # A compiled graph knows which of its operands vary. Its weights' shapes then vary nowhere.
    known = {
        operand: walk.between(node.plan.storages[read].shape, variant.storages[read].shape)
        for node in program.nodes
        for variant, _ in node.variants[index : index + 1]
        for operand, read in zip(node.operands, node.plan.reads, strict=True)
        if operand in program.inputs
    }
    fixed = {program.inputs[operand] for operand, marks in known.items() if not marks}
    values = {
        operand: known.get(operand, () if base in fixed else walk.of_input(base.shape))
        for operand, base in program.inputs.items()
    }
    numbers, unsure, is_after = [], program.inputs.keys() - known.keys(), False
    for node, form in zip(program.nodes, forms, strict=True):
        other = Form.of(*node.variants[index]) if node.variants else None
        if other is not None and other.outline.structure == form.outline.structure:
            numbers.append(other.outline.numbers)
            is_after = True
            types = zip(node.values, node.plan.result_types, other.plan.result_types, strict=True)
            values.update(
                (at, walk.between(ours.shape, theirs.shape)) for at, ours, theirs in types
            )
            continue
        inputs = [operand for operand in node.operands if operand in unsure]
        unsure.difference_update(inputs)
        # After such a graph, a size that is merely equal varies only where it meets one that does.
        if is_after and not any(values.get(each) for each in node.operands if each not in inputs):
            values.update(dict.fromkeys(inputs, ()))
        pairs = zip(node.plan.reads, node.operands, strict=True)
        storages = {storage: values[operand] for storage, operand in pairs if operand in values}
        numbers.append(walk.form(form, storages).outline.numbers)
        values.update(zip(node.values, map(storages.__getitem__, node.plan.results), strict=True))
    return np.concatenate(numbers)


def at_other_lengths(
    program: Program, forms: Sequence[Form], lengths: Collection[int]
) -> list[np.ndarray]:
    """The numbers that `program` would probably have if these lengths were others."""
    count = min((len(node.variants) for node in program.nodes if node.variants), default=1)
    return [_guess(program, forms, lengths, index) for index in range(count)]


def declared_numbers(program: Program, forms: Sequence[Form]) -> dict[int, Declared]:
    """For each declared size, where among the program's numbers it stands.

    Its variants tell it from another size, or a width, that is equal in this call.
    """
    found: dict[Declared, int] = {}
    start = 0
    for node, form in zip(program.nodes, forms, strict=True):
        outline = form.outline
        if missing := [each for each in node.declared if each not in found]:
            others = (Form.of(*variant).outline for variant in node.variants)
            rows = [
                each.numbers for each in (outline, *others) if each.structure == outline.structure
            ]
            for declared in missing if len(rows) == 1 + len(node.variants) > 1 else ():
                if (same := (np.transpose(rows) == declared.lengths).all(1)).any():
                    found[declared] = start + int(same.argmax())
        start += len(outline.numbers)
    return {position: declared for declared, position in found.items()}
