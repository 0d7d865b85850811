"""Runs a foreach op on many small tensors as one op, on the vector that joins them.

An optimizer's ops then cost the compiler little more for 500 biases than for one.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.graph.arrays import ArrayType, Sizes, View, dense_strides
from deferfuse.graph.plan import Number, Plan, Step
from deferfuse.ops.registry import OpSpec

_FEWEST_STEPS = 32
# In elements. Joining copies a tensor, and each op is a pass over the copy.
_LARGEST_TENSOR = 1024


@dataclass(eq=False)
class Part:
    """Neighbouring elements of a vector, which are cut out only if something needs them alone."""

    vector: Array
    start: int
    shape: Sizes

    @cached_property
    def array(self) -> Array:
        return client.backend().part_of(self.vector, self.start, self.shape)


def alone(value: Any) -> Any:
    return value.array if isinstance(value, Part) else value


def _flat(value: Array | Part | ArrayType) -> Array:
    if isinstance(value, ArrayType):  # a storage that was never written
        return lax.full((value.size,), 0, value.dtype)
    array = alone(value)
    return lax.reshape(array, (array.size,))


def join(values: Sequence[Array | Part | ArrayType]) -> Array:
    parts = [each for each in values if isinstance(each, Part)]
    if len(parts) < len(values) or any(each.vector is not parts[0].vector for each in parts):
        return client.backend().computed_once(lax.concatenate(list(map(_flat, values)), 0))
    places = np.concatenate([each.start + np.arange(math.prod(each.shape)) for each in parts])
    vector = parts[0].vector
    return vector if np.array_equal(places, np.arange(len(vector))) else _take(vector, places)


def _take(vector: Array, places: np.ndarray) -> Array:
    return vector.at[places.astype(np.int32)].get(mode="promise_in_bounds")


def repeated(vector: Array, counts: Sequence[int]) -> Array:
    return _take(vector, np.repeat(np.arange(len(counts)), counts))


def _spread(numbers: Sequence[Part], sizes: Sequence[int]) -> Array:
    """Each step's number, for each of its elements."""
    if all(each is numbers[0] for each in numbers):
        return numbers[0].array
    return repeated(join(numbers), sizes)


def _parts(step: Step) -> Iterator[Any]:
    yield from (*step.arguments, *step.keywords.values(), *step.destinations)


def _is_shared_number(plan: Plan, view: View, shared: Collection[int]) -> bool:
    """Such as the factor by which all gradients are clipped."""
    is_whole = view.type == plan.storages[view.storage]
    return is_whole and not view.shape and view.storage in shared


def _kind(plan: Plan, step: Step, shared: Collection[int]) -> Hashable | None:
    """What joinable steps have in common, or None if this one must run by itself."""
    rule, result = cast(OpSpec, step.rule), step.destinations[0]
    if not rule.fuses or rule.needs or len(step.destinations) > 1 or result is None:
        return None
    layout = result.shape, dense_strides(result.shape, range(len(result.shape)))
    kinds: list[Any] = [rule.name, step.promotion, *step.keywords]
    for part in _parts(step):
        if isinstance(part, View) and _is_shared_number(plan, part, shared):
            kinds.append(part)
        elif isinstance(part, View):
            base = plan.storages[part.storage]
            is_whole = (part.type.size, part.dtype) == (base.size, base.dtype)
            if not is_whole or (part.shape, part.strides) != layout:
                return None
            if part.conjugate or part.negative:
                return None
            kinds.append(part.dtype)
        elif isinstance(part, Number):
            kinds.append((part.dtype, *(plan.slots[slot].dtype for slot in part.slots)))
        elif isinstance(part, int | float | str | None):
            kinds.append(repr(part))
        else:
            return None
    return tuple(kinds) if result.type.size <= _LARGEST_TENSOR else None


def groups_in(plan: Plan) -> list[list[int]]:
    """Steps that can run as one, by position. None depends on another step, or another on it."""
    is_long = len(plan.steps) >= _FEWEST_STEPS
    if not is_long or plan.has_effect or not client.backend().joins_small_tensors:
        return []
    writes = [{view.storage for view in step.destinations if view} for step in plan.steps]
    touches = [
        written | {view.storage for view in step.sources()}
        for step, written in zip(plan.steps, writes, strict=True)
    ]
    users = Counter(storage for each in touches for storage in each)
    contested = {storage for each in writes for storage in each if users[storage] > 1}
    shared = {storage for storage, count in users.items() if count >= _FEWEST_STEPS}
    groups: dict[Hashable, list[int]] = {}
    for index, step in enumerate(plan.steps):
        if contested.isdisjoint(touches[index]) and (kind := _kind(plan, step, shared)):
            groups.setdefault(kind, []).append(index)
    return [group for group in groups.values() if len(group) >= _FEWEST_STEPS]


def as_one_step(
    steps: Sequence[Step], storages: Sequence[Any], words: Sequence[Part]
) -> tuple[Step, list[Array], list[Array]]:
    """One step that does the work of these, with the storages and the words that it names."""
    sizes = [cast(View, step.destinations[0]).type.size for step in steps]
    vectors: list[Array] = []
    numbers: list[Array] = []

    def widened(view: View) -> View:
        return replace(view, storage=len(vectors), shape=(sum(sizes),), strides=(1,))

    def joined(*column: Any) -> Any:
        first = column[0]
        if isinstance(first, View) and not first.shape and len(set(column)) == 1:
            vectors.append(lax.reshape(join([storages[first.storage]]), ()))
            return replace(first, storage=len(vectors) - 1)
        if isinstance(first, View):
            view = widened(first)
            vectors.append(join([storages[each.storage] for each in column]))
            return view
        if isinstance(first, Number):
            start = len(numbers)
            for slots in zip(*(each.slots for each in column), strict=True):
                numbers.append(_spread([words[slot] for slot in slots], sizes))
            return replace(first, slots=tuple(range(start, len(numbers))))
        return first

    first = steps[0]
    arguments = tuple(map(joined, *(step.arguments for step in steps)))
    keywords = {name: joined(*(step.keywords[name] for step in steps)) for name in first.keywords}
    result = widened(cast(View, first.destinations[0]))
    return Step(first.rule, arguments, keywords, (result,), first.promotion), vectors, numbers


def split(vector: Array, steps: Sequence[Step], plan: Plan) -> Iterator[tuple[int, Part]]:
    """The result of each step, with its storage."""
    vector, start = client.backend().computed_once(vector), 0
    for step in steps:
        result = cast(View, step.destinations[0])
        yield result.storage, Part(vector, start, plan.storages[result.storage].shape)
        start += result.type.size
