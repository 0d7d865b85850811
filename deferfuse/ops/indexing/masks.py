"""Ops that pack or unpack the elements under a mask, when the result's shape is known."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from deferfuse.graph.arrays import Sizes
from deferfuse.numerics.sizes import varies
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.indexing.selections import Selection, index_dtype, positions_along, rows_of
from deferfuse.ops.own_ops import define
from deferfuse.ops.reductions.searching import insertion_points
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering


def _running_count(mask: Array) -> Array:
    return lax.cumsum(dtypes.cast(dtypes.cast(mask.ravel(), dtypes.BOOL), index_dtype(mask.size)))


def _first_true(mask: Array, count: int) -> tuple[Array, Array]:
    """The flat positions of the first `count` true elements, and which of those exist."""
    counts = _running_count(mask)
    if not varies([count, mask.size]) and count * mask.size.bit_length() <= 2 * mask.size:
        positions = insertion_points(counts, positions_along((count,), 0), right=True)
    else:
        # A search for each of so many would cost more than a write for each element.
        places = jnp.where(dtypes.cast(mask.ravel(), dtypes.BOOL), counts - 1, count)
        positions = Selection.of_slices((count,), {0: places}).write(
            jnp.full(count, mask.size, counts.dtype), positions_along(counts.shape, 0)
        )
    return jnp.minimum(positions, mask.size - 1), positions < mask.size


def _coordinates(positions: Array, shape: Sizes) -> list[Array]:
    found = []
    for size in reversed(shape[1:]):
        divisor = jnp.asarray(size, positions.dtype)
        found.append(lax.rem(positions, divisor))
        positions = lax.div(positions, divisor)
    return [positions, *reversed(found)]


COORDINATES = define(
    "coordinates(Tensor self, SymInt count) -> Tensor",
    lambda tensor, count: tensor.new_empty(tensor.ndim, count, dtype=torch.int64),
    lambda tensor, count: tensor.nonzero_static(size=count, fill_value=0).t(),
)


def _coordinates_on_host(call: Arguments) -> np.ndarray:
    found = np.argwhere(call["self"].data).T
    if found.shape != call["result"].shape:
        raise RuntimeError("The mask comes of floats, which the device has rounded otherwise.")
    return found


def _coordinate_ranges(call: Arguments) -> ranges.Range:
    rows = tuple(ranges.between(0, size - 1) for size in call["self"].shape)
    return ranges.Range(ranges.union(rows).spans, parts=rows)


@lowering(
    COORDINATES,
    shapes=Shapes.META,
    pads=True,
    on_host=_coordinates_on_host,
    range=_coordinate_ranges,
)
def coordinates(array: Array, count: int) -> Array:
    """`nonzero`, transposed, once its count has been read."""
    return jnp.stack(_coordinates(_first_true(array, count)[0], array.shape))


@lowering(aten.nonzero_static, pads=True)
def nonzero_static(array: Array, *, size: int, fill_value: int) -> Array:
    if array.size == 0:
        return jnp.asarray(fill_value, dtypes.INT64)
    positions, exists = _first_true(array, size)
    found = dtypes.cast(jnp.stack(_coordinates(positions, array.shape), 1), dtypes.INT64)
    return jnp.where(exists[:, None], found, fill_value)


def _source_suffices(call: Arguments) -> ranges.Verdict:
    mask, supply, size = call["mask"], call["source"].size, call["result"].size
    return supply >= size or mask.satisfies(lambda each: each.sum() * (size // mask.size) <= supply)


@lowering(
    aten.masked_scatter,
    shapes=Shapes.COPIED,
    pads=True,
    checks=_source_suffices,
    on_host=True,
    range=ranges.copies("self", "source"),
)
def masked_scatter(array: Array, mask: Array, source: Array, *, require: Require) -> Array:
    array, mask = jnp.broadcast_arrays(array, mask)
    counts = _running_count(mask)
    message = "got a mask with more true elements than its source has"
    require(counts[-1] <= source.size, RuntimeError, message)
    taken = rows_of(source.ravel(), jnp.clip(counts - 1, 0, source.size - 1))
    return jnp.where(mask, taken.reshape(array.shape), array)


@lowering(aten.masked_scatter_backward, shapes=Shapes.UNCHECKED, pads=True)
def masked_scatter_backward(gradient: Array, mask: Array, sizes: list[int]) -> Array:
    gradient, mask = jnp.broadcast_arrays(gradient, mask)
    positions, exists = _first_true(mask, math.prod(sizes))
    return jnp.where(exists, rows_of(gradient.ravel(), positions), jnp.zeros((), gradient.dtype))


def _has_output_size(arguments: Arguments) -> bool:
    return arguments["output_size"] is not None


def _repeats_add_up(call: Arguments) -> ranges.Verdict:
    verdict: ranges.Verdict = call["repeats"].satisfies(
        lambda each: (each >= 0).all() and each.sum() == call["output_size"]
    )
    return verdict


@lowering(
    aten.repeat_interleave.Tensor,
    accepts=_has_output_size,
    shapes=Shapes.META,
    pads=True,
    checks=_repeats_add_up,
    on_host=True,
    range=lambda call: ranges.between(0, call["repeats"].size - 1),
)
def repeated_positions(repeats: Array, *, output_size: int, require: Require) -> Array:
    require(repeats >= 0, RuntimeError, "got a negative number of repeats")
    message = "got repeats that do not add up to its output_size"
    require(jnp.sum(repeats) == output_size, RuntimeError, message)
    places = positions_along((output_size,), 0)
    ends = lax.cumsum(dtypes.cast(repeats, places.dtype))
    return jnp.minimum(insertion_points(ends, places, right=True), repeats.size - 1)
