"""Ops that pack or unpack the elements under a mask, when the result's shape is known."""

import math

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops import dtypes
from deferfuse.ops.indexing.selections import Selection, index_dtype, positions_along, rows_of
from deferfuse.ops.reductions.searching import insertion_points
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering


def _running_count(mask: Array) -> Array:
    return lax.cumsum(dtypes.cast(dtypes.cast(mask.ravel(), dtypes.BOOL), index_dtype(mask.size)))


def _first_true(mask: Array, count: int) -> tuple[Array, Array]:
    """The flat positions of the first `count` true elements, and which of those exist."""
    counts = _running_count(mask)
    if count * mask.size.bit_length() <= 2 * mask.size:
        positions = insertion_points(counts, positions_along((count,), 0), right=True)
    else:
        # A search for each of so many would cost more than a write for each element.
        places = jnp.where(dtypes.cast(mask.ravel(), dtypes.BOOL), counts - 1, count)
        positions = Selection.of_slices((count,), {0: places}).write(
            jnp.full(count, mask.size, counts.dtype), positions_along(counts.shape, 0)
        )
    return jnp.minimum(positions, mask.size - 1), positions < mask.size


@lowering(aten.nonzero_static)
def nonzero_static(array: Array, *, size: int, fill_value: int) -> Array:
    if array.size == 0:
        return jnp.asarray(fill_value, dtypes.INT64)
    positions, exists = _first_true(array, size)
    coordinates = dtypes.cast(jnp.stack(jnp.unravel_index(positions, array.shape), 1), dtypes.INT64)
    return jnp.where(exists[:, None], coordinates, fill_value)


@lowering(aten.masked_scatter, shapes=Shapes.COPIED)
def masked_scatter(array: Array, mask: Array, source: Array, *, require: Require) -> Array:
    array, mask = jnp.broadcast_arrays(array, mask)
    counts = _running_count(mask)
    message = f"got a mask with more true elements than the {source.size} of its source"
    require(counts[-1] <= source.size, RuntimeError, message)
    taken = rows_of(source.ravel(), jnp.clip(counts - 1, 0, source.size - 1))
    return jnp.where(mask, taken.reshape(array.shape), array)


@lowering(aten.masked_scatter_backward, shapes=Shapes.UNCHECKED)
def masked_scatter_backward(gradient: Array, mask: Array, sizes: list[int]) -> Array:
    gradient, mask = jnp.broadcast_arrays(gradient, mask)
    positions, exists = _first_true(mask, math.prod(sizes))
    return jnp.where(exists, rows_of(gradient.ravel(), positions), jnp.zeros((), gradient.dtype))


def _has_output_size(arguments: Arguments) -> bool:
    return arguments["output_size"] is not None


@lowering(aten.repeat_interleave.Tensor, accepts=_has_output_size, shapes=Shapes.META)
def repeated_positions(repeats: Array, *, output_size: int, require: Require) -> Array:
    require(repeats >= 0, RuntimeError, "got a negative number of repeats")
    message = f"got repeats that do not add up to its output_size of {output_size}"
    require(jnp.sum(repeats) == output_size, RuntimeError, message)
    places = positions_along((output_size,), 0)
    ends = lax.cumsum(dtypes.cast(repeats, places.dtype))
    return jnp.minimum(insertion_points(ends, places, right=True), repeats.size - 1)
