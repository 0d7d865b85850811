"""Forms: plans with no strides, whose numbers can be swapped for others or for symbols.

Strides are products of sizes, and would be hard to tell from them. So each view becomes the
reshape, slice, transposition and broadcast that it amounts to.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from deferfuse.graph.arrays import ArrayType, Sizes, View, dense_order
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.plan import Plan, Size, Step
from deferfuse.graph.windows import axes_of, find_window, moving_order


class Role(enum.IntEnum):
    """What a number of a form is."""

    LENGTH = 0  # of an axis
    ARGUMENT = 1  # a size argument, which may be anything
    PLACE = 2  # a start or a step in memory
    POSITION = 3  # a start or an argument that only a padded executable can take as an input


@dataclass(frozen=True, slots=True)
class Access(View):
    """A view, as operations on its storage's array. The strides hold only while nothing varies.

    Reshape to `frame`, take `counts` elements from `starts` by `steps`, reshape to the axes
    `order` of the view, and broadcast along the rest. A view of everything has no frame.
    """

    order: Sizes = ()
    frame: Sizes = ()
    counts: Sizes = ()
    starts: Sizes = ()
    steps: Sizes = ()
    # False for a view that needs a gather or a change of dtype. `steps` are then its strides.
    regular: bool = True
    travels: bool = False  # whether its offset is the call's, rather than part of the plan


def _access(view: View, base: ArrayType, offset: int) -> Access:
    def made(**fields: Any) -> Access:
        layout = view.shape, view.strides, offset, None, view.conjugate, view.negative
        travels = view.offset_slot is not None
        return Access(view.storage, view.dtype, *layout, travels=travels, **fields)

    if view.dtype == base.dtype and 0 not in view.shape:
        if view.covers(base):
            order = dense_order(view.shape, view.strides) or ()
            return made(order=tuple(axis for axis in order if view.shape[axis] > 1))
        if (window := find_window(base.size, axes_of(view), offset)) is not None:
            return made(
                order=tuple(moving_order(view)),
                frame=window.shape,
                counts=window.counts,
                starts=window.starts(offset),
                steps=window.steps,
            )
    return made(starts=(offset,), steps=view.strides, regular=False)


@dataclass(frozen=True)
class Form:
    plan: Plan
    storages: tuple[ArrayType, ...]
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, plan: Plan, offsets: Sequence[int]) -> "Form":
        bases = list(plan.storages)

        def convert(part: Any) -> Any:
            if not isinstance(part, View):
                return part
            offset = part.offset if part.offset_slot is None else offsets[part.offset_slot]
            return _access(part, bases[part.storage], offset)

        steps = []
        for step in plan.steps:
            steps.append(step.mapped(convert))
            for view in filter(None, step.destinations):
                bases[view.storage] = view.base_after_write(bases[view.storage])
        return cls(plan, plan.storages, tuple(steps))

    def _renumbered(self, change: Callable[[Role, Any], Any], seen: Callable[[Any], Any]) -> "Form":
        def each(role: Role, numbers: Sizes) -> Sizes:
            return tuple(change(role, number) for number in numbers)

        def convert(part: Any) -> Any:
            match part:
                case Access():
                    seen((part.order, len(part.frame), part.regular))
                    return replace(
                        part,
                        shape=each(Role.LENGTH, part.shape),
                        frame=each(Role.LENGTH, part.frame),
                        counts=each(Role.LENGTH, part.counts),
                        starts=each(Role.PLACE if part.travels else Role.POSITION, part.starts),
                        steps=each(Role.PLACE, part.steps),
                    )
                case ArrayType():
                    seen(part.ndim)
                    return ArrayType(each(Role.LENGTH, part.shape), part.dtype)
                case Size():
                    role = Role.POSITION if part.is_position else Role.ARGUMENT
                    return replace(part, value=change(role, part.value))
            return part

        storages = tuple(map(convert, self.storages))
        return Form(self.plan, storages, tuple(step.mapped(convert) for step in self.steps))

    def with_numbers(self, numbers: Sequence[Any]) -> "Form":
        remaining = iter(numbers)
        return self._renumbered(lambda role, number: next(remaining), lambda part: None)

    def storage_types(self, numbers: Sequence[Any]) -> tuple[ArrayType, ...]:
        return replace(self, steps=()).with_numbers(numbers).storages

    def describe(self) -> tuple[int, np.ndarray, list[Any]]:
        """The fields of its outline, with numbers that may be traced."""
        structure: list[Any] = [self.plan.template, self.plan.reads]
        roles, numbers = [], []

        def note(role: Role, number: int) -> int:
            roles.append(role)
            numbers.append(number)
            # Axes of 0 and 1 broadcast and vanish, so they are never padded.
            structure.append(
                (2 if number > 1 else int(number > 0)) if role is Role.LENGTH else role.name
            )
            return number

        self._renumbered(note, structure.append)
        return fingerprint(structure), np.array(roles, np.int8), numbers

    @cached_property
    def outline(self) -> "Outline":
        structure, roles, numbers = self.describe()
        return Outline(structure, roles, np.array(numbers, np.int64))


@dataclass(frozen=True)
class Outline:
    """A form, apart from its numbers. Forms of one structure differ in nothing else."""

    structure: int
    roles: np.ndarray
    numbers: np.ndarray
