"""Sorts, running totals and scatters, each along the lines of one axis, as library calls."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.cpu.library import Call, Layout, parts_for

_DTYPES = frozenset(
    np.dtype(each) for each in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "bfloat16")
)
# In elements.
_SORTING_GRAIN, _SUMMING_GRAIN = 2**11, 2**16


def suit_library(*arrays: Any, **_: Any) -> bool:
    return all(each.dtype in _DTYPES and each.size > 0 for each in arrays)


def sort_suits_library(*arrays: Any, num_keys: int, **_: Any) -> bool:
    """XLA is quick at sorting one array by itself."""
    return len(arrays) > 1 and suit_library(*arrays[:num_keys])


def _along(
    kernel: str, operands: Sequence[Array], axis: int, grain: int, *results: Any
) -> Sequence[Array]:
    array = operands[-1]
    others = [each for each in range(array.ndim) if each != axis]
    divided = max(others, key=lambda each: array.shape[each], default=None)
    parts = 1 if divided is None else min(parts_for(array.size, grain), array.shape[divided])
    layouts = [Layout(range(array.ndim), [divided])] * (len(operands) + len(results))
    return Call(kernel, [axis], [parts], layouts).trace(operands, *results)


def sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """One stable sort for each key, from the least significant."""
    results = list(arrays)
    for key in reversed(range(num_keys)):
        kinds = (jax.ShapeDtypeStruct(arrays[0].shape, each) for each in (arrays[key].dtype, "i8"))
        keys, order = _along("sort", [results[key]], dimension, _SORTING_GRAIN, *kinds)
        results = [
            keys
            if at == key
            else jnp.take_along_axis(each, order, dimension, mode="promise_in_bounds")
            for at, each in enumerate(results)
        ]
    return results


def top_k_suits_library(keys: Any, *, k: int, **_: Any) -> bool:
    return k > 0 and suit_library(keys)


def top_k(keys: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    keys = jnp.moveaxis(keys, axis, -1)
    rows, width = keys.reshape(-1, keys.shape[-1]), max(keys.dtype.itemsize, 4)
    if jnp.issubdtype(keys.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(rows.astype(f"f{width}"), f"i{width}")
        rows = jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    kind = jax.ShapeDtypeStruct((len(rows), k), np.int32)
    (positions,) = _along("top_k", [rows.astype(f"i{width}")], 1, _SUMMING_GRAIN, kind)
    positions = positions.reshape(*keys.shape[:-1], k)
    values = jnp.take_along_axis(keys, positions, -1, mode="promise_in_bounds")
    return [jnp.moveaxis(each, -1, axis) for each in (values, positions)]


def scatter_suits_library(
    array: Any, indices: Any, updates: Any, *, dimension_numbers: Any, **_: Any
) -> bool:
    """Many updates along the last axis, for which XLA takes three times as long."""
    rows, last = tuple(range(array.ndim - 1)), (array.ndim - 1,)
    return (
        dimension_numbers == lax.ScatterDimensionNumbers((), last, last, rows, rows)
        and updates.ndim == array.ndim
        and indices.dtype == np.int32
        and array.dtype in ("f4", "f8", "i4", "i8")
        and updates.size >= max(array.size // 4, _SUMMING_GRAIN)
    )


def scatter_add(array: Array, indices: Array, updates: Array, **_: Any) -> Array:
    count = math.prod(array.shape[:-1])
    rows = array.reshape(count, -1)
    if count == 1 and array.dtype.kind == "i":
        # Integers add up alike in any order, so each thread may fill a small table of its own.
        count = math.gcd(parts_for(updates.size, max(8 * array.size, _SUMMING_GRAIN)), updates.size)
        rows = jnp.pad(rows, [(0, count - 1), (0, 0)])
    operands = [rows, indices.reshape(count, -1), updates.reshape(count, -1)]
    kind = jax.ShapeDtypeStruct(rows.shape, array.dtype)
    (totals,) = _along("scatter_add", operands, 1, _SUMMING_GRAIN, kind)
    return totals.reshape(-1, *array.shape).sum(0, array.dtype)


def running(kernel: str, array: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    flipped = [axis] * reverse
    kind = jax.ShapeDtypeStruct(array.shape, array.dtype)
    (totals,) = _along(kernel, [jnp.flip(array, flipped)], axis, _SUMMING_GRAIN, kind)
    return jnp.flip(totals, flipped)
