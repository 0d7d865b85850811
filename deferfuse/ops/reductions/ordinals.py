"""Sorting and selection by integer digits, for XLA's CPU backend.

It is quick only at sorting one array of integers, and at the largest few of float32 numbers.
Anything else calls a comparator for each pair: five and a hundred times as slow.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.ops import dtypes
from deferfuse.ops.indexing.selections import elements_along

LONGEST = 2**31 - 1  # a position fills the bits that a 32-bit key leaves of an int64
_DIGIT = 22  # bits, which a float32 holds exactly
_UINT64 = np.dtype(np.uint64)


def ordinal(array: Array) -> Array:
    """Integers that order and tie as the elements do, with NaN the largest."""
    if not dtypes.is_floating(array.dtype):
        return array
    array = dtypes.widen(array)
    bits = lax.bitcast_convert_type(array, np.dtype(f"i{array.dtype.itemsize}"))
    magnitude = np.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(array), magnitude, jnp.where(bits < 0, -(bits & magnitude), bits))


def _above_least(keys: Array, axis: int) -> Array:
    return (keys - keys.min(axis, keepdims=True)).astype(_UINT64)


def _order_of_words(keys: Array, axis: int) -> Array:
    positions = lax.broadcasted_iota(dtypes.INT64, keys.shape, axis)
    packed = keys.astype(dtypes.INT64) << 31 | positions
    return dtypes.cast(lax.sort(packed, axis, is_stable=False) & LONGEST, dtypes.INT32)


def ascending_order(array: Array, axis: int) -> Array:
    """The positions of a stable sort."""
    keys = ordinal(array)
    if keys.dtype.itemsize <= 4:
        return _order_of_words(keys, axis)
    keys = _above_least(keys, axis)
    order, high = _order_of_words(keys & (2**32 - 1), axis), keys >> 32

    def by_high_words() -> Array:
        return elements_along(order, axis, _order_of_words(elements_along(high, axis, order), axis))

    # Most int64 tensors hold indices or counts, which have no high words.
    finished: Array = lax.cond(high.any(), by_high_words, lambda: order)
    return finished


def largest_positions(array: Array, count: int) -> Array:
    """Where the `count` largest along the last axis are: largest first, and earliest of equals.

    As in `lax.top_k`, a NaN with its sign bit set is the least.
    """
    keys = ordinal(array)
    if dtypes.is_floating(array.dtype):
        keys = jnp.where(jnp.isnan(array) & jnp.signbit(array), -keys, keys)
    bits, axis = 8 * keys.dtype.itemsize, keys.ndim - 1
    keys = keys.astype(_UINT64) - np.uint64(np.iinfo(keys.dtype).min % 2**64)
    # Infinite for an element that higher digits have put in or out.
    settled = jnp.zeros(keys.shape, dtypes.FLOAT32)
    for shift in reversed(range(0, bits, _DIGIT)):
        digits = settled + ((keys >> shift) & (2**_DIGIT - 1)).astype(dtypes.INT32).astype("f4")
        # XLA finds its quick kernel by the shape of the code, which the barriers keep.
        best, positions = lax.optimization_barrier(
            lax.top_k(lax.optimization_barrier(digits), count)
        )
        last = best[..., -1:]
        settled = jnp.where(digits == last, 0, jnp.where(digits > last, np.inf, -np.inf))
        settled = settled.astype(dtypes.FLOAT32)
    return lax.sort((~elements_along(keys, axis, positions), positions), axis, num_keys=2)[1]
