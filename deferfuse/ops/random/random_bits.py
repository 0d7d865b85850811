"""Random words and numbers, as a function of a draw's seed and each element's logical position.

The generator is Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"),
written out as elementwise integer arithmetic. So XLA fuses it into whatever uses the numbers, and
one seed gives the same bits on every platform and with every release of JAX.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.graph.arrays import Sizes
from deferfuse.ops.dtypes import FLOAT64

WORD, DOUBLE_WORD = np.dtype(np.uint32), np.dtype(np.uint64)

# The fewest rounds with which the generator's authors found it to pass BigCrush.
_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
# Odd multipliers, which keep the keys of nearby counts and streams far from those of nearby seeds.
_COUNT_SPACING = np.uint32(0x85EBCA6B)
_STREAM_SPACING = np.uint32(0xC2B2AE35)

Pair = tuple[Array, Array]


def threefry(key: Pair, counter: Pair, rounds: int = _ROUNDS) -> Pair:
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    first, second = counter[0] + key[0], counter[1] + key[1]
    for index in range(rounds):
        rotation = _ROTATIONS[index % 8]
        first = lax.add(first, second)
        rotated = lax.bitwise_or(
            lax.shift_left(second, np.uint32(rotation)),
            lax.shift_right_logical(second, np.uint32(32 - rotation)),
        )
        second = lax.bitwise_xor(first, rotated)
        if index % 4 == 3:
            injection = index // 4 + 1
            first = lax.add(first, schedule[injection % 3])
            second = lax.add(second, schedule[(injection + 1) % 3] + np.uint32(injection))
    return first, second


def stream(seed: Array, number: Array | int) -> Array:
    """The seed of further numbers for the same draw. Stream 0 is the draw itself."""
    shift = jnp.asarray(number, WORD) * _STREAM_SPACING
    return seed + jnp.where(np.arange(4) == 3, shift, np.uint32(0))


def words(seed: Array, shape: Sizes) -> Pair:
    """Two independent 32-bit words for each element."""
    seed_low, seed_high, count_low, count_high = (
        lax.index_in_dim(seed, index, keepdims=False) for index in range(4)
    )
    size = math.prod(shape)
    position = lax.iota(WORD if size <= 2**32 else DOUBLE_WORD, size).reshape(shape)
    if position.dtype != WORD:
        count_high += (position >> 32).astype(WORD)
    key = seed_low, seed_high + count_high * _COUNT_SPACING
    return threefry(key, (position.astype(WORD), lax.broadcast(count_low, shape)))


def double_words(seed: Array, shape: Sizes) -> Array:
    high, low = words(seed, shape)
    return high.astype(DOUBLE_WORD) << 32 | low.astype(DOUBLE_WORD)


def _significands(seed: Array, shape: Sizes, dtype: np.dtype) -> tuple[Array, int]:
    """Signed integers with as many random bits as `dtype` holds exactly, and that number."""
    if dtype == FLOAT64:
        return (double_words(seed, shape) >> 11).astype(np.int64), 53
    return (words(seed, shape)[0] >> 8).astype(np.int32), 24


def unit(seed: Array, shape: Sizes, dtype: np.dtype) -> Array:
    """Uniform in [0, 1), as float32 or float64."""
    integers, digits = _significands(seed, shape, dtype)
    return integers.astype(dtype) * 2.0**-digits


def open_unit(seed: Array, shape: Sizes, dtype: np.dtype) -> Array:
    """Uniform in (0, 1), so that the logarithms of it and of its complement are finite."""
    integers, digits = _significands(seed, shape, dtype)
    return (integers | 1).astype(dtype) * 2.0**-digits


def standard_normal(seed: Array, shape: Sizes, dtype: np.dtype) -> Array:
    integers, digits = _significands(seed, shape, dtype)
    # Odd numerators lie symmetrically inside (-1, 1).
    signed = (2 * integers + (1 - 2**digits)).astype(dtype) * 2.0**-digits
    return lax.erf_inv(signed) * math.sqrt(2)


def _multiply_high(left: Array, right: Array) -> Array:
    """The upper half of the full product of two unsigned integers."""
    half = left.dtype.itemsize * 4
    mask = left.dtype.type(2**half - 1)
    left_low, left_high, right_low, right_high = (
        left & mask,
        left >> half,
        right & mask,
        right >> half,
    )
    middle = left_high * right_low + (left_low * right_low >> half)
    carry = left_low * right_high + (middle & mask)
    return left_high * right_high + (middle >> half) + (carry >> half)


def below(seed: Array, shape: Sizes, bound: Array) -> Array:
    """Unsigned integers under `bound`, where 0 stands for the whole range of its dtype.

    It scales 64 random bits, since a 64-bit remainder takes the TPU compiler 20 seconds.
    """
    if bound.dtype == DOUBLE_WORD:
        bits = double_words(seed, shape)
        return jnp.where(bound == 0, bits, _multiply_high(bits, bound))
    high, low = words(seed, shape)
    fraction = high * bound
    carries = fraction + _multiply_high(low, bound) < fraction
    return jnp.where(bound == 0, high, _multiply_high(high, bound) + carries)
