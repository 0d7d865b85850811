"""Constant, reflection and replication padding. A negative width crops."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes
from deferfuse.ops.registry import Shapes, aten, lowering

# Gives what goes before and after an array along an axis, for two widths that are not negative.
Borders = Callable[[Array, int, int, int], tuple[Array, Array]]


def _widths(rank: int, padding: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded axis, with the widths before and after it."""
    return zip(reversed(range(rank)), padding[::2], padding[1::2], strict=False)


@lowering(aten.constant_pad_nd, special={"value": (0,)}, shapes=Shapes.CHEAP, pads=True)
def constant_pad(array: Array, padding: list[int], value: Array | float) -> Array:
    config = [(0, 0, 0)] * array.ndim
    for axis, before, after in _widths(array.ndim, padding):
        config[axis] = (before, after, 0)
    return lax.pad(array, dtypes.cast(jnp.asarray(value), array.dtype), config)


def _mirrored(array: Array, axis: int, before: int, after: int) -> tuple[Array, Array]:
    last = array.shape[axis] - 1
    head = lax.slice_in_dim(array, 1, before + 1, axis=axis)
    tail = lax.slice_in_dim(array, last - after, last, axis=axis)
    return lax.rev(head, [axis]), lax.rev(tail, [axis])


def _repeated(array: Array, axis: int, before: int, after: int) -> tuple[Array, Array]:
    first, last = lax.index_in_dim(array, 0, axis), lax.index_in_dim(array, -1, axis)
    return jnp.repeat(first, before, axis), jnp.repeat(last, after, axis)


def _pad(borders: Borders, padding: list[int], array: Array) -> Array:
    for axis, before, after in _widths(array.ndim, padding):
        head, tail = borders(array, axis, max(before, 0), max(after, 0))
        array = lax.concatenate([head, array, tail], axis)
        # One side's border may be made of elements that the other side crops.
        array = lax.slice_in_dim(
            array, max(-before, 0), array.shape[axis] + min(after, 0), axis=axis
        )
    return array


def _pad_backward(borders: Borders, padding: list[int], gradient: Array, like: ArrayType) -> Array:
    if gradient.size == 0:
        return jnp.zeros(like.shape, like.dtype)
    gradient = dtypes.widen(gradient)
    source = jax.ShapeDtypeStruct(like.shape, gradient.dtype)
    summed: Array = jax.linear_transpose(partial(_pad, borders, padding), source)(gradient)[0]
    return summed


def _in_all_ranks(name: str) -> list[object]:
    return [getattr(aten, name.format(rank)) for rank in (1, 2, 3)]


@lowering(*_in_all_ranks("reflection_pad{}d"), shapes=Shapes.CHEAP, pads=True)
def reflection_pad(array: Array, padding: list[int]) -> Array:
    return _pad(_mirrored, padding, array)


@lowering(*_in_all_ranks("replication_pad{}d"), shapes=Shapes.CHEAP, pads=True)
def replication_pad(array: Array, padding: list[int]) -> Array:
    return _pad(_repeated, padding, array)


@lowering(
    *_in_all_ranks("reflection_pad{}d_backward"),
    shape_only={"self"},
    shapes=Shapes.CHEAP | Shapes.UNCHECKED,
    pads=True,
)
def reflection_pad_backward(gradient: Array, like: ArrayType, padding: list[int]) -> Array:
    return _pad_backward(_mirrored, padding, gradient, like)


@lowering(
    *_in_all_ranks("replication_pad{}d_backward"),
    shape_only={"self"},
    shapes=Shapes.CHEAP | Shapes.UNCHECKED,
    pads=True,
)
def replication_pad_backward(gradient: Array, like: ArrayType, padding: list[int]) -> Array:
    return _pad_backward(_repeated, padding, gradient, like)
