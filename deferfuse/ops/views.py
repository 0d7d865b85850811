"""Reads and writes through a strided view, by reshapes, slices and transposes if it can."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.graph.arrays import ArrayType, View, dense_order
from deferfuse.graph.windows import (
    Axes,
    Window,
    axes_of,
    find_window,
    merged,
    moving_order,
    sliding_window,
)
from deferfuse.ops.bitcasts import reinterpret, restore
from deferfuse.ops.dtypes import INT32, INT64

# An axis whose windows overlap, as `unfold` makes, is read as this many slices at most.
_MOST_SLICES = 64


@dataclass(frozen=True)
class MovingOffset:
    value: Array
    sliding: bool


Offset = int | MovingOffset


def _reach(axes: Axes) -> int:
    return 1 + sum((size - 1) * stride for size, stride in axes)


def _starts(window: Window, offset: Array) -> list[Array]:
    return [
        jnp.zeros_like(offset)
        if span == size
        else lax.rem(lax.div(offset, offset.dtype.type(unit)), offset.dtype.type(size))
        for unit, size, span in zip(window.units, window.shape, window.spans, strict=True)
    ]


def _read_window(base: Array, window: Window, offset: int | Array) -> Array:
    base = lax.reshape(base, window.shape)
    if isinstance(offset, int):
        starts = window.starts(offset)
    else:
        base = lax.dynamic_slice(
            base, _starts(window, offset), window.spans, allow_negative_indices=False
        )
        starts = (0,) * base.ndim
    if window.counts == base.shape:
        return base
    return lax.slice(base, starts, np.add(starts, window.spans).tolist(), window.steps)


def _write_window(base: Array, window: Window, offset: int | Array, value: Array) -> Array:
    shaped = lax.reshape(base, window.shape)
    value = lax.reshape(value, window.counts)
    starts = (
        [np.int32(start) if start < 2**31 else np.int64(start) for start in window.starts(offset)]
        if isinstance(offset, int)
        else _starts(window, offset)
    )
    if window.spans != window.counts:
        gaps = [(0, 0, step - 1) for step in window.steps]
        chosen = lax.pad(jnp.ones(window.counts, bool), False, gaps)
        old = lax.dynamic_slice(shaped, starts, window.spans, allow_negative_indices=False)
        value = lax.select(chosen, lax.pad(value, jnp.zeros((), value.dtype), gaps), old)
    # The CPU would compute `x[1:] = x[:-1] + 1` while it overwrites x, and read its own output.
    value = client.backend().computed_once(value)
    updated = lax.dynamic_update_slice(shaped, value, starts, allow_negative_indices=False)
    return lax.reshape(updated, base.shape)


def _padded_window(axes: Axes) -> Window | None:
    """A view that is no box in its base may be one in its own stretch, padded to whole rows."""
    size, stride = merged(axes)[0]
    return find_window(size * stride, axes, 0) if size * stride >= _reach(axes) else None


def _pad_to(stretch: Array, window: Window) -> Array:
    return jnp.pad(stretch, (0, math.prod(window.shape) - stretch.size))


def _positions(axes: Axes) -> Array:
    dtype = INT32 if _reach(axes) < 2**31 else INT64
    shape = tuple(size for size, _ in axes)
    terms = [
        lax.broadcasted_iota(dtype, shape, axis) * stride for axis, (_, stride) in enumerate(axes)
    ]
    return sum(terms[1:], terms[0])


def _stretch(base: Array, axes: Axes) -> Window:
    return Window((base.size,), (_reach(axes),), (1,))


def _locate(base: Array, axes: Axes, offset: Offset) -> tuple[Window | None, int | Array]:
    if isinstance(offset, int):
        return find_window(base.size, axes, offset), offset
    return sliding_window(base.size, axes) if offset.sliding else None, offset.value


def _take(base: Array, axes: Axes, offset: Offset) -> Array:
    """The view's elements, in memory order and in any shape."""
    window, start = _locate(base, axes, offset)
    if window is not None:
        return _read_window(base, window, start)
    stretch = _read_window(base, _stretch(base, axes), start)
    if not axes:
        return stretch
    if (window := _padded_window(axes)) is not None:
        return _read_window(_pad_to(stretch, window), window, 0)
    for axis in sorted(range(len(axes)), key=lambda each: axes[each][0]):
        (count, stride), rest = axes[axis], axes[:axis] + axes[axis + 1 :]
        if count <= _MOST_SLICES and (len(rest) <= 1 or _padded_window(rest) is not None):
            shape = [size for size, _ in rest]
            slices = [_take(stretch, rest, index * stride).reshape(shape) for index in range(count)]
            return jnp.stack(slices, axis)
    return stretch.at[_positions(axes)].get(mode="promise_in_bounds")


def _put(base: Array, axes: Axes, offset: Offset, value: Array) -> Array:
    window, start = _locate(base, axes, offset)
    if window is not None:
        return _write_window(base, window, start, value)
    stretch = _read_window(base, _stretch(base, axes), start)
    if not axes:
        stretch = value
    elif (window := _padded_window(axes)) is not None:
        stretch = _write_window(_pad_to(stretch, window), window, 0, value)[: stretch.size]
    else:
        stretch = stretch.at[_positions(axes)].set(value, mode="promise_in_bounds")
    return _write_window(base, _stretch(base, axes), start, stretch)


def apply_signs(value: Array, view: View) -> Array:
    value = jnp.conj(value) if view.conjugate else value
    return -value if view.negative else value


def read(base: Array | ArrayType, view: View, offset: Offset) -> Array:
    """The tensor that `view` shows of `base`. A storage that was never written reads as zeros."""
    if isinstance(base, ArrayType) or 0 in view.shape:
        return jnp.zeros(view.shape, view.dtype)
    covered = view.covers(ArrayType(base.shape, base.dtype))
    if base.dtype != view.dtype:
        base = reinterpret(base, view.dtype)
    order = dense_order(view.shape, view.strides) if covered else None
    if order is None:
        order = moving_order(view)
        base = _take(base, axes_of(view), offset)
    value = lax.reshape(base, [view.shape[axis] for axis in order])
    value = lax.transpose(value, np.argsort(order).tolist())
    if value.shape != view.shape:
        value = lax.broadcast_in_dim(value, view.shape, sorted(order))
    return apply_signs(value, view)


def write(base: Array | ArrayType, view: View, offset: Offset, value: Array) -> Array:
    """The storage's value once `value`, of the view's type, is stored through `view`."""
    value = apply_signs(value, view)
    before = ArrayType(base.shape, base.dtype)
    order = dense_order(view.shape, view.strides)
    if order is not None and view.covers(before):
        return lax.reshape(lax.transpose(value, order), view.base_after_write(before).shape)
    if isinstance(base, ArrayType):
        base = jnp.zeros(base.shape, base.dtype)
    if 0 in view.shape:
        return base
    order = moving_order(view)
    if math.prod(view.shape[axis] for axis in order) != value.size:
        # Along an expanded axis every write lands on one element, and the last one stays.
        starts = [0 if axis in order else size - 1 for axis, size in enumerate(view.shape)]
        value = lax.slice(value, starts, view.shape)
    value = lax.reshape(value, [view.shape[axis] for axis in sorted(order)])
    value = lax.transpose(value, [sorted(order).index(axis) for axis in order])
    if base.dtype == view.dtype:
        return _put(base, axes_of(view), offset, value)
    return restore(_put(reinterpret(base, view.dtype), axes_of(view), offset, value), base)
