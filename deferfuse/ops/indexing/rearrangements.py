"""Ops that copy elements to places that shapes alone decide."""

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes
from deferfuse.ops.indexing.selections import Selection, positions_along
from deferfuse.ops.registry import Arguments, Shapes, aten, lowering
from deferfuse.ops.sizes import axis_of


@lowering(aten.cat, shapes=Shapes.CHEAP, pads=True)
def cat(arrays: list[Array], dim: int, *, result: ArrayType) -> Array:
    # A tensor of shape (0,) may be joined to tensors of any shape.
    parts = [dtypes.cast(each, result.dtype) for each in arrays if each.size]
    return jnp.concatenate(parts, dim)


@lowering(aten.stack, aten._stack, shapes=Shapes.CHEAP, pads=True)
def stack(arrays: list[Array], dim: int, *, result: ArrayType) -> Array:
    return jnp.stack([dtypes.cast(each, result.dtype) for each in arrays], dim)


@lowering(aten.flip, shapes=Shapes.COPIED, pads=True)
def flip(array: Array, dims: list[int]) -> Array:
    return lax.rev(array, [axis_of(array, dim) for dim in dims]) if array.ndim else array


@lowering(aten.roll, shapes=Shapes.COPIED, pads=True)
def roll(array: Array, shifts: list[int], dims: list[int]) -> Array:
    return jnp.roll(array, shifts, dims) if dims else jnp.roll(array.ravel(), shifts[0])


@lowering(aten.repeat, shapes=Shapes.CHEAP, pads=True)
def repeat(array: Array, repeats: list[int]) -> Array:
    return jnp.tile(array, repeats)


def _diagonal_numbers(array: Array) -> Array:
    shape = array.shape[-2:]
    return positions_along(shape, 1) - positions_along(shape, 0)


def _nearest_diagonal(array: Array, diagonal: int) -> int:
    """A diagonal that selects the same elements, and fits the dtype of the positions."""
    return max(-array.shape[-2], min(diagonal, array.shape[-1]))


@lowering(aten.tril, shapes=Shapes.COPIED, pads=True)
def tril(array: Array, diagonal: int) -> Array:
    kept = _diagonal_numbers(array) <= _nearest_diagonal(array, diagonal)
    return jnp.where(kept, array, jnp.zeros((), array.dtype))


@lowering(aten.triu, shapes=Shapes.COPIED, pads=True)
def triu(array: Array, diagonal: int) -> Array:
    kept = _diagonal_numbers(array) >= _nearest_diagonal(array, diagonal)
    return jnp.where(kept, array, jnp.zeros((), array.dtype))


@lowering(aten.pixel_shuffle, pads=True)
def pixel_shuffle(images: Array, factor: int) -> Array:
    blocks = images.reshape(-1, factor, factor, *images.shape[-2:])
    return blocks.transpose(0, 3, 1, 4, 2)


@lowering(aten.pixel_unshuffle, pads=True)
def pixel_unshuffle(images: Array, factor: int) -> Array:
    height, width = images.shape[-2:]
    blocks = images.reshape(-1, height // factor, factor, width // factor, factor)
    return blocks.transpose(0, 2, 4, 1, 3)


@lowering(aten.channel_shuffle, pads=True)
def channel_shuffle(images: Array, groups: int) -> Array:
    batch, channels = images.shape[:2]
    return images.reshape(batch, groups, channels // groups, -1).swapaxes(1, 2)


def _index_is_exact_in_float32(arguments: Arguments) -> bool:
    """A run-time number arrives in the precision of its op's tensors."""
    return max(arguments["input_sizes"], default=0) <= 2**24


@lowering(
    aten.select_backward,
    runtime={"index"},
    accepts=_index_is_exact_in_float32,
    shapes=Shapes.COPIED | Shapes.CHEAP | Shapes.UNCHECKED,
    pads=True,
)
def select_backward(gradient: Array, sizes: list[int], dim: int, index: Array) -> Array:
    # Unlike a write into zeros, a choice fuses with the sum over the steps of a recurrent loop.
    axis, index = dim % len(sizes), dtypes.cast(index, dtypes.INT32)
    gradient = jnp.broadcast_to(gradient, sizes[:axis] + sizes[axis + 1 :])
    chosen = positions_along(sizes, axis) == jnp.where(index < 0, index + sizes[axis], index)
    return jnp.where(chosen, jnp.expand_dims(gradient, axis), jnp.zeros((), gradient.dtype))


@lowering(aten.unfold_backward, shapes=Shapes.CHEAP | Shapes.UNCHECKED, pads=True)
def unfold_backward(gradient: Array, sizes: list[int], dim: int, size: int, step: int) -> Array:
    if gradient.size == 0:
        return jnp.zeros(sizes, gradient.dtype)
    if not sizes:
        return gradient
    axis = dim % len(sizes)
    windows = jnp.moveaxis(gradient, -1, axis + 1)
    grid = windows.shape[axis : axis + 2]
    if size > step:
        sources = positions_along(grid, 0) * step + positions_along(grid, 1)
        zeros = jnp.zeros(sizes, gradient.dtype)
        return Selection.of_slices(sizes, {axis: sources}).add(zeros, windows)
    # Windows that do not overlap only need the gaps between them filled.
    zero = jnp.zeros((), gradient.dtype)
    gaps = [(0, (step - size) * (each == axis + 1), 0) for each in range(windows.ndim)]
    joined = lax.pad(windows, zero, gaps).reshape(*sizes[:axis], -1, *sizes[axis + 1 :])
    rest = [(0, wanted - length, 0) for wanted, length in zip(sizes, joined.shape, strict=True)]
    return lax.pad(joined, zero, rest)
