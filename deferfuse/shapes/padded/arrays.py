"""Padded arrays, and the ways to move their elements about. Padding may hold anything."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.numerics.sizes import is_symbolic, varies
from deferfuse.ops.dtypes import INT32, INT64
from deferfuse.shapes import symbols
from deferfuse.shapes.symbols import Dimension, quotient

# An axis is a row-major grid of factors, each padded by itself. So joining (batch, length) for a
# linear layer, and splitting it again, moves nothing. An axis of one factor is *compact*.
Axis = tuple[Dimension, ...]


class Unsupported(Exception):
    """An op cannot be computed on padded arrays."""


@partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["axes", "counts"])
@dataclass(frozen=True)
class Padded:
    array: Array  # along an axis where it has size 1, it stands for its broadcast
    axes: tuple[Axis, ...]
    counts: bool = False  # whether it is 0, 1, 2..., which needs no gather to reshape

    @classmethod
    def compact(cls, array: Array, shape: Sequence[Dimension]) -> "Padded":
        return cls(array, tuple((size,) for size in shape))

    @property
    def shape(self) -> tuple[Dimension, ...]:
        return tuple(map(math.prod, self.axes))

    def with_axis(self, array: Array, axis: int, factors: Axis) -> "Padded":
        return Padded(array, (*self.axes[:axis], factors, *self.axes[axis + 1 :]))


def _joined(factors: Sequence[Dimension]) -> Axis:
    """Fixed factors join the one before them, as they have no padding of their own."""
    result: list[Dimension] = []
    for factor in factors:
        if result and not is_symbolic(factor):
            factor = factor * result.pop()
        if factor != 1:
            result.append(factor)
    return tuple(result) or (1,)


def resized(array: Array, axis: int, size: int) -> Array:
    if array.shape[axis] >= size:
        return lax.slice_in_dim(array, 0, size, axis=axis)
    widths = [(0, (size - length) * (at == axis), 0) for at, length in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def _take(array: Array, axis: int, positions: Array) -> Array:
    return jnp.take(array, positions, axis, mode="clip")


def along(vector: Array, axis: int, rank: int) -> Array:
    return lax.expand_dims(vector, [each for each in range(rank) if each != axis])


class Extents:
    """The bounds and the run-time values of a program's symbols."""

    def __init__(self, bounds: Mapping[str, int], values: Mapping[str, Array]) -> None:
        self._bounds, self._values = bounds, values

    def padded(self, size: Dimension) -> int:
        return symbols.padded(size, self._bounds)

    def room(self, factors: Axis) -> int:
        return math.prod(map(self.padded, factors))

    def true(self, size: Any) -> Any:
        """A dimension as a number or a scalar array. Other scalars pass through."""
        if not is_symbolic(size):
            return size
        dtype = self.counter(size)
        return symbols.evaluate(
            size, {name: each.astype(dtype) for name, each in self._values.items()}
        )

    def counter(self, *factors: Dimension) -> np.dtype:
        return INT32 if self.room(factors) < 2**31 else INT64

    def positions(self, factors: Axis) -> Array:
        """For each place along an axis, its position among the true elements."""
        grid, dtype = tuple(map(self.padded, factors)), self.counter(*factors)
        total = lax.broadcasted_iota(dtype, grid, 0)
        for axis, factor in enumerate(factors[1:], 1):
            total = total * self.true(factor) + lax.broadcasted_iota(dtype, grid, axis)
        return total.ravel()

    def is_true(self, factors: Axis) -> Array:
        """Which places along an axis are not padding."""
        grid, dtype = tuple(map(self.padded, factors)), self.counter(*factors)
        inside = [
            lax.broadcasted_iota(dtype, grid, axis) < self.true(factor)
            for axis, factor in enumerate(factors)
            if is_symbolic(factor)
        ]
        return reduce(jnp.logical_and, inside).ravel()

    def full(self, value: Padded) -> Padded:
        """With every broadcast carried out."""
        return replace(
            value, array=jnp.broadcast_to(value.array, tuple(map(self.room, value.axes)))
        )

    def filled(self, value: Padded, axes: Sequence[int], filler: Any) -> Array:
        """The array, with `filler` in the padding of these axes."""
        array = self.full(value).array
        masks = [
            along(self.is_true(value.axes[axis]), axis, array.ndim)
            for axis in axes
            if varies(value.axes[axis])
        ]
        if not masks:
            return array
        return jnp.where(reduce(jnp.logical_and, masks), array, jnp.asarray(filler, array.dtype))

    def _compacted(self, array: Array, axis: int, factors: Axis) -> Array:
        size = math.prod(factors)
        if len(_joined(factors)) == 1:
            return resized(array, axis, self.padded(size))
        rest, unit = self.positions((size,)), 1
        places = jnp.zeros_like(rest)
        for factor in reversed(factors):
            divisor = jnp.asarray(self.true(factor), rest.dtype)
            places, rest = places + lax.rem(rest, divisor) * unit, lax.div(rest, divisor)
            unit *= self.padded(factor)
        return _take(array, axis, places)

    def _spread(self, array: Array, axis: int, factors: Axis) -> Array:
        if len(_joined(factors)) == 1:
            return resized(array, axis, self.room(factors))
        return _take(array, axis, self.positions(factors))

    def laid_out(self, value: Padded, axis: int, factors: Axis) -> Padded:
        """The same elements, with other factors for one axis."""
        array = value.array
        if value.axes[axis] == factors:
            return value
        if array.shape[axis] > 1:
            array = self._spread(self._compacted(array, axis, value.axes[axis]), axis, factors)
        return value.with_axis(array, axis, factors)

    def compacted(self, value: Padded, axes: Sequence[int] | None = None) -> Padded:
        for axis in range(len(value.axes)) if axes is None else axes:
            value = self.laid_out(value, axis, (value.shape[axis],))
        return self.full(value)

    def reshape(self, value: Padded, shape: Sequence[Dimension]) -> Padded:
        if tuple(shape) == value.shape:
            return value
        if (size := math.prod(shape)) != math.prod(value.shape):
            # They are equal at every size that is served, though the symbols do not say so.
            value = Padded.compact(resized(self.flat(value), 0, self.padded(size)), [size])
        if value.counts:
            grid = tuple(map(self.padded, shape))
            counts = self.positions(tuple(shape)).astype(value.array.dtype)
            return Padded.compact(counts.reshape(grid), shape)
        if not varies(shape):
            return Padded.compact(self.full(value).array.reshape(shape), shape)
        rest = [factor for axis in value.axes for factor in axis if factor != 1]
        array = self.full(value).array.reshape(tuple(map(self.padded, rest)))
        axes: list[Axis] = []
        done = 0  # the axes of `array` that are in `axes`
        for size in shape:
            taken: list[Dimension] = []
            while size != 1:
                if (left := quotient(size, rest[0])) is not None:
                    taken.append(rest.pop(0))
                    size, done = left, done + 1
                elif (inner := quotient(rest[0], size)) is not None:
                    array = self._spread(array, done, (size, inner))
                    split = self.padded(size), self.padded(inner)
                    array = array.reshape(*array.shape[:done], *split, *array.shape[done + 1 :])
                    rest[:1] = size, inner
                else:
                    pair = rest[0], rest[1]
                    array = self._compacted(lax.collapse(array, done, done + 2), done, pair)
                    rest[:2] = [math.prod(pair)]
            axes.append(tuple(taken))
        return Padded(array.reshape(tuple(map(self.room, axes))), tuple(map(self._tidy, axes)))

    def flat(self, value: Padded) -> Array:
        """A vector that begins with the true elements, in row-major order."""
        return self.compacted(self.reshape(value, [math.prod(value.shape)]), [0]).array

    def _tidy(self, factors: Axis) -> Axis:
        joined = _joined(factors)
        return joined if self.room(joined) == self.room(factors) else factors

    def window(self, value: Padded, axis: int, start: Any, count: Dimension, step: Any) -> Padded:
        """`count` elements of one axis. `start` and `step` may be dimensions or scalar arrays."""
        if count == value.shape[axis] and not varies([start]) and start == 0:
            return value
        value, room = self.compacted(value, [axis]), self.padded(count)
        if not varies([start, step]):
            end = start + (room - 1) * step + 1
            array = resized(value.array, axis, max(end, value.array.shape[axis]))
            array = lax.slice_in_dim(array, start, end, step, axis)
        elif not varies([step, count]) and step == 1:
            array = lax.dynamic_slice_in_dim(value.array, self.true(start), count, axis)
        else:
            places = self.true(start) + self.positions((count,)) * self.true(step)
            array = _take(value.array, axis, places)
        return value.with_axis(array, axis, (count,))

    def placed(
        self, value: Padded, axis: int, start: Any, step: Any, size: Dimension
    ) -> tuple[Padded, Array]:
        """The inverse of `window` into an axis of `size`, and which places it has filled."""
        value, count = self.compacted(value, [axis]), self.true(value.shape[axis])
        places = distances = self.positions((size,)) - self.true(start)
        if varies([step]) or step != 1:
            places = lax.div(distances, jnp.asarray(self.true(step), distances.dtype))
        is_filled = (distances >= 0) & (places < count) & (places * self.true(step) == distances)
        if varies([start, step]):
            array = _take(value.array, axis, places)
        else:
            widths = [(0, 0, 0)] * len(value.axes)
            reach = start + (value.array.shape[axis] - 1) * step + 1
            widths[axis] = start, self.padded(size) - reach, step - 1
            array = lax.pad(value.array, jnp.zeros((), value.array.dtype), widths)
        return value.with_axis(array, axis, (size,)), along(is_filled, axis, array.ndim)

    def updated(
        self, base: Padded, value: Padded, starts: Sequence[Any], steps: Sequence[Any]
    ) -> Padded:
        """`base` with `value` written into a window that lies inside it."""
        partial_axes = [at for at, size in enumerate(base.shape) if size != value.shape[at]]
        base = self.compacted(base, partial_axes)
        for axis in set(range(len(base.axes))) - set(partial_axes):
            value = self.laid_out(value, axis, base.axes[axis])
        if not varies([*steps, *(value.shape[axis] for axis in partial_axes)]) and {*steps} <= {1}:
            array = client.backend().computed_once(self.full(value).array)  # as in ops/views.py
            dtype = self.counter(max(base.array.shape, default=0))
            places = [jnp.asarray(self.true(start), dtype) for start in starts]
            return Padded(lax.dynamic_update_slice(base.array, array, places), base.axes)
        chosen = jnp.ones((), bool)
        for axis in partial_axes:
            value, is_filled = self.placed(value, axis, starts[axis], steps[axis], base.shape[axis])
            chosen &= is_filled
        return Padded(jnp.where(chosen, value.array, base.array), base.axes)


def transposed(value: Padded, order: Sequence[int]) -> Padded:
    return Padded(lax.transpose(value.array, order), tuple(value.axes[axis] for axis in order))


def broadcast(value: Padded, shape: Sequence[Dimension], places: Sequence[int]) -> Padded:
    """As `lax.broadcast_in_dim`. It is carried out only when an op needs it."""
    sizes, axes = [1] * len(shape), [(size,) for size in shape]
    for axis, place in enumerate(places):
        sizes[place] = value.array.shape[axis]
        axes[place] = value.axes[axis] if value.shape[axis] != 1 else axes[place]
    return Padded(lax.broadcast_in_dim(value.array, sizes, places), tuple(axes))
