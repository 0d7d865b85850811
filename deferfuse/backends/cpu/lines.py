"""Sorts and running totals, each along the lines of one axis, as library calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.cpu.library import Call, Layout, parts_for

_DTYPES = frozenset(
    map(np.dtype, (bool, "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", jnp.bfloat16))
)
# In elements.
_SORTING_GRAIN, _SUMMING_GRAIN = 2**11, 2**16


def suit_library(*arrays: Any, **_: Any) -> bool:
    return all(each.dtype in _DTYPES and each.size > 0 for each in arrays)


def sort_suits_library(*arrays: Any, num_keys: int, **_: Any) -> bool:
    """XLA is quick at sorting one array by itself."""
    return len(arrays) > 1 and suit_library(*arrays[:num_keys])


def _along(kernel: str, array: Array, axis: int, grain: int, *results: Any) -> Sequence[Array]:
    others = [each for each in range(array.ndim) if each != axis]
    divided = max(others, key=lambda each: array.shape[each], default=None)
    parts = 1 if divided is None else min(parts_for(array.size, grain), array.shape[divided])
    layouts = [Layout(range(array.ndim), [divided])] * (1 + len(results))
    return Call(kernel, [axis], [parts], layouts).trace([array], *results)


def sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """One stable sort for each key, from the least significant."""
    results = list(arrays)
    for key in reversed(range(num_keys)):
        kinds = (jax.ShapeDtypeStruct(arrays[0].shape, each) for each in (arrays[key].dtype, "i8"))
        keys, order = _along("sort", results[key], dimension, _SORTING_GRAIN, *kinds)
        results = [
            keys
            if at == key
            else jnp.take_along_axis(each, order, dimension, mode="promise_in_bounds")
            for at, each in enumerate(results)
        ]
    return results


def largest_positions(keys: Array, count: int) -> Array:
    """Of equal keys, the first is taken, as by `lax.top_k`."""
    rows = keys.reshape(-1, keys.shape[-1])
    if jnp.issubdtype(keys.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(rows.astype(np.float64), np.int64)
        rows = jnp.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    kind = jax.ShapeDtypeStruct((len(rows), count), np.int64)
    (positions,) = _along("top_k", rows.astype(np.int64), 1, _SUMMING_GRAIN, kind)
    return positions.reshape(*keys.shape[:-1], count)


def running(kernel: str, array: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    flipped = [axis] * reverse
    kind = jax.ShapeDtypeStruct(array.shape, array.dtype)
    (totals,) = _along(kernel, jnp.flip(array, flipped), axis, _SUMMING_GRAIN, kind)
    return jnp.flip(totals, flipped)
