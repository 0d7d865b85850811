"""Sums in stages, which XLA's CPU backend would otherwise make slow or inexact."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# A running float32 sum of more terms than this drifts out of PyTorch's tolerance.
_LONGEST_SUM, _PIECE = 1024, 256
_ROWS, _CACHED = 8, 2**14


def _running_sum(array: Array, axes: Sequence[int]) -> Array:
    # With `lax.add` itself, this would be the primitive that is being lowered.
    return lax.reduce(array, array.dtype.type(0), lambda total, term: total + term, axes)


def _sum_in_pieces(array: Array, axes: list[int], axis: int, piece: int, strided: bool) -> Array:
    """First sum `piece` terms at a time along `axis`: neighbours, or else evenly spread ones."""
    count = array.shape[axis] // piece
    split = (piece, count) if strided else (count, piece)
    pieces = lax.slice_in_dim(array, 0, count * piece, axis=axis)
    pieces = pieces.reshape(*array.shape[:axis], *split, *array.shape[axis + 1 :])
    total = staged_sum(
        lax.optimization_barrier(_running_sum(pieces, [axis + (not strided)])), axes=axes
    )
    if count * piece == array.shape[axis]:
        return total
    return total + staged_sum(lax.slice_in_dim(array, count * piece, None, axis=axis), axes=axes)


def staged_sum(array: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """Sum in stages. A barrier keeps XLA from joining them again."""
    axes = sorted(axes)
    sizes = [array.shape[axis] for axis in axes]
    terms = math.prod(sizes)
    if terms <= 2 * _ROWS or not jnp.issubdtype(array.dtype, jnp.inexact):
        return _running_sum(array, axes)
    if math.prod(array.shape[axes[-1] + 1 :]) > 1 and array.size >= _CACHED:
        # XLA walks down each column by itself, which is seven times as slow as adding rows.
        axis = axes[sizes.index(max(sizes))]
        return _sum_in_pieces(array, axes, axis, min(_ROWS, max(sizes)), strided=True)
    if terms <= _LONGEST_SUM:
        return _running_sum(array, axes)
    if sizes[-1] > _LONGEST_SUM:
        return _sum_in_pieces(array, axes, axes[-1], _PIECE, strided=False)
    outer = next(at for at in range(len(axes)) if math.prod(sizes[at:]) <= _LONGEST_SUM)
    return staged_sum(
        lax.optimization_barrier(_running_sum(array, axes[outer:])), axes=axes[:outer]
    )
