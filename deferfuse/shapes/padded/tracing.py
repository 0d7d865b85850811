"""Runs a bounded program's lowerings: each is traced with symbolic sizes, then run padded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deferfuse.compat.jax_internals import INLINE
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Size, Step
from deferfuse.graph.program import Program
from deferfuse.graph.region import Node
from deferfuse.numerics.sizes import is_at_most, varies
from deferfuse.ops import views
from deferfuse.ops.joining import alone
from deferfuse.ops.registry import OpSpec
from deferfuse.ops.tracing import PlanRun, ProgramFunction
from deferfuse.shapes import symbols
from deferfuse.shapes.forms import Access, Form
from deferfuse.shapes.padded import (
    control,  # noqa: F401  They add rules.
    mixing,  # noqa: F401  They add rules.
    moving,  # noqa: F401  They add rules.
    strided,
)
from deferfuse.shapes.padded.arrays import Extents, Padded, Unsupported, broadcast, transposed
from deferfuse.shapes.padded.primitives import evaluate, plain

_MOST_FRAME_WASTE = 2


class Unboundable(Exception):
    """The program must be compiled for its exact sizes."""


@dataclass(frozen=True)
class Place:
    """A start or a step that is an input, by its position among the program's sizes."""

    position: int


def _numbers_of(access: Access) -> tuple[Any, ...]:
    return *access.shape, *access.frame, *access.counts, *access.starts, *access.steps


class _PaddedRun(PlanRun):
    """Its storages are padded, and its views are accesses whose numbers may be symbolic."""

    def __init__(
        self,
        form: Form,
        reads: Sequence[Any],
        words: Sequence[Array],
        sizes: Sequence[Array],
        extents: Extents,
    ) -> None:
        super().__init__(form.plan, (), reads, words)
        self.values: list[Any] = [
            each if isinstance(each, Padded) else kind
            for each, kind in zip(self.storages, form.storages, strict=True)
        ]
        self._sizes, self._extents = sizes, extents
        self._operands: dict[int, Array] = {}

    def whole(self, storage: int) -> Padded:
        base = self.values[storage]
        if isinstance(base, ArrayType):
            return broadcast(plain(jnp.zeros((), base.dtype)), base.shape, ())
        return cast(Padded, base)

    def _is_fixed(self, access: Access) -> bool:
        return not varies((*_numbers_of(access), *self.values[access.storage].shape))

    def _fixed_base(self, access: Access) -> Array | ArrayType:
        base = self.values[access.storage]
        return base if isinstance(base, ArrayType) else self._extents.full(base).array

    def _given(self, number: Any) -> Any:
        return self._sizes[number.position] if isinstance(number, Place) else number

    def _places(self, access: Access) -> tuple[list[Any], list[Any]]:
        return list(map(self._given, access.starts)), list(map(self._given, access.steps))

    def _has_wasteful_frame(self, access: Access) -> bool:
        """A step that changes trades one of a frame's sizes for another, and each has a bound."""
        room = self._extents.room
        return room(access.frame) > _MOST_FRAME_WASTE * room(self.values[access.storage].shape)

    def _flat_places(self, access: Access) -> tuple[Any, list[Any]]:
        """The offset and the strides that its window has in the storage."""
        true, (starts, steps) = self._extents.true, self._places(access)
        units = [true(math.prod(access.frame[axis + 1 :])) for axis in range(len(access.frame))]
        offset = sum(true(start) * unit for start, unit in zip(starts, units, strict=True))
        return offset, [true(step) * unit for step, unit in zip(steps, units, strict=True)]

    def _read(self, access: Access) -> Padded:
        if self._is_fixed(access):
            return plain(views.read(self._fixed_base(access), access, access.offset))
        if 0 in access.shape:
            return broadcast(plain(jnp.zeros((), access.dtype)), access.shape, ())
        value, (starts, steps) = self.whole(access.storage), self._places(access)
        if not access.regular:
            value = strided.read(self._extents, value, access.type, starts[0], steps)
            return replace(value, array=views.apply_signs(value.array, access))
        if self._has_wasteful_frame(access):
            kind = ArrayType(access.counts, access.dtype)
            value = strided.read(self._extents, value, kind, *self._flat_places(access))
        elif access.frame:
            value = self._extents.reshape(value, access.frame)
            windows = zip(starts, access.counts, steps, strict=True)
            for axis, window in enumerate(windows):
                value = self._extents.window(value, axis, *window)
        value = self._extents.reshape(value, [access.shape[axis] for axis in access.order])
        value = transposed(value, np.argsort(access.order).tolist())
        value = broadcast(value, access.shape, sorted(access.order))
        return replace(value, array=views.apply_signs(value.array, access))

    def _write(self, access: Access, value: Padded) -> None:
        extents = self._extents
        if self._is_fixed(access):
            array = extents.full(value).array
            self.values[access.storage] = plain(
                views.write(self._fixed_base(access), access, access.offset, array)
            )
            return
        if 0 in access.shape:
            return
        axes, (starts, steps) = sorted(access.order), self._places(access)
        value = replace(value, array=views.apply_signs(value.array, access))
        if not access.regular:
            base = self.whole(access.storage)
            self.values[access.storage] = strided.write(extents, base, value, starts[0], steps)
            return
        value = extents.reshape(value, [access.shape[axis] for axis in axes])
        value = transposed(value, [axes.index(axis) for axis in access.order])
        if self._has_wasteful_frame(access):
            base, value = self.whole(access.storage), extents.reshape(value, access.counts)
            value = strided.write(extents, base, value, *self._flat_places(access))
        elif access.frame:
            base = extents.reshape(self.whole(access.storage), access.frame)
            value = extents.reshape(value, access.counts)
            value = extents.updated(base, value, starts, steps)
        self.values[access.storage] = extents.reshape(value, self.values[access.storage].shape)

    def read(self, view: View) -> Array:
        return self._operands[id(view)]

    def resolve(self, argument: Any, step: Step) -> Any:
        return self._given(super().resolve(argument, step))

    def run(self, step: Step, index: int) -> None:
        sources = cast(list[Access], step.sources())
        operands = list(map(self._read, sources))
        parts = *step.parts(), *step.destinations
        numbers = [
            size for each in parts if isinstance(each, View | ArrayType) for size in each.shape
        ]
        numbers += [each.value for each in parts if isinstance(each, Size)]

        def compute(*arrays: Array) -> tuple[list[Array | None], list[Array]]:
            self._operands = dict(zip(map(id, sources), arrays, strict=True))
            self.failures = []
            return self.compute(step, index), self.failures

        earlier, rule = self.failures, cast(OpSpec, step.rule)
        if not varies(numbers):
            arrays = [self._extents.full(each).array for each in operands]
            results, failures = jax.tree.map(plain, compute(*arrays))
        elif rule.fuses or rule.pads:
            types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in sources]
            closed, shapes = jax.make_jaxpr(compute, return_shape=True)(*types)
            values = evaluate(self._extents, closed, operands)
            results, failures = jax.tree.unflatten(jax.tree.structure(shapes), values)
        else:
            raise Unsupported("its lowering needs exact sizes")
        self.failures = earlier + [each.array for each in failures]
        for view, result in zip(step.destinations, results, strict=False):
            if result is not None:
                self._write(cast(Access, view), result)


class _FormFunction:
    """As a plan's function: traced once for a stack of equal layers."""

    takes_parts = False

    def __init__(self, form: Form, bounds: dict[str, int], sizes: list[Array]) -> None:
        self.meanings: list[tuple[str, str]] = []

        def run(sizes: list[Array], reads: list[Any], words: list[Array]) -> Any:
            extents = Extents(bounds, dict(zip(bounds, sizes, strict=False)))
            state = _PaddedRun(form, reads, words, sizes, extents)
            for index, step in enumerate(form.steps):
                state.run(step, index)
            self.meanings = state.meanings
            return [state.whole(storage) for storage in form.plan.results], state.failures

        self.call = jax.tree_util.Partial(jax.jit(run, inline=INLINE), sizes)


def symbolic_values(program: Program) -> list[Any]:
    """The value of each of the program's size rules: a symbolic dimension, or a Place."""
    bounds = program.bounds
    assert bounds is not None
    dimensions = symbols.make(bounds.ranges)
    places = list(map(Place, range(len(dimensions), bounds.word_count)))
    values = bounds.rules.evaluate([*dimensions, *places])
    lengths = (values[at] for at in sorted(bounds.rules.lengths))
    if unproved := [each for each in lengths if not is_at_most(2, each)]:
        return bounds.rules.evaluate([*symbols.make(bounds.ranges, unproved), *places])
    return values


class PaddedFunction(ProgramFunction):
    def enter(self, inputs: dict[int, Array], words: dict[int, Array]) -> dict[int, Any]:
        program, bounds = self.program, self.program.bounds
        assert bounds is not None
        sizes = [words[word.position] for word in program.size_words]
        limits = {name: high for name, (_, high) in bounds.ranges.items()}
        self._extents = Extents(limits, dict(zip(limits, sizes, strict=False)))
        values, shared = symbolic_values(program), {}
        self._by_node = {}
        for node, form, numbers in zip(
            program.nodes, bounds.forms, bounds.numbers_by_node(values), strict=True
        ):
            identity = form.outline.structure, numbers
            if identity not in shared:
                shared[identity] = _FormFunction(form.with_numbers(numbers), limits, sizes)
            self._by_node[id(node)] = shared[identity]
        types = bounds.edges(program, values)
        return {
            operand: Padded.compact(alone(array), types[operand].shape)
            for operand, array in inputs.items()
        }

    def function_of(self, node: Node) -> Any:
        return self._by_node[id(node)]

    def refusal(self, index: int, error: Exception) -> Exception:
        plan = self.program.nodes[index].plan
        # JAX raises TypeError for shapes that it does not know to be equal.
        if isinstance(error, TypeError) and "shapes" in str(error):
            return Unboundable(f"no rule was found for how the sizes change at {plan.line}")
        reason = str(error) if isinstance(error, Unsupported) else "its lowering needs exact sizes"
        return Unboundable(f"{plan.name} at {plan.line} cannot be bounded, as {reason}")

    def leave(self, value: Any) -> Array:
        array: Array = self._extents.compacted(value).array
        return array
