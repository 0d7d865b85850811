"""Truncating division. A TPU has no 64-bit integers, and takes 20 s to compile XLA's stand-in."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client

# Far more than a float32 quotient's error, so that an estimate is never too large. Each round
# then settles 16 bits, and leaves a remainder that is under twice the divisor at the end.
_SHORTFALL, _ROUNDS = np.float32(1 - 2**-17), 4


def _unsigned(dividend: Array, divisor: Array) -> tuple[Array, Array]:
    scale = _SHORTFALL / divisor.astype(np.float32)
    quotient, rest = jnp.zeros_like(dividend), dividend
    for _ in range(_ROUNDS):
        estimate = (rest.astype(np.float32) * scale).astype(np.uint64)
        quotient, rest = quotient + estimate, rest - estimate * divisor
    is_short = rest >= divisor
    return quotient + is_short, jnp.where(is_short, rest - divisor, rest)


def by_estimates(dividend: Array, divisor: Array) -> tuple[Array, Array]:
    """The exact quotient and remainder of 64-bit integers, from float32 quotients."""
    if dividend.dtype == np.uint64:
        return _unsigned(dividend, divisor)
    magnitudes = _unsigned(abs(dividend).astype(np.uint64), abs(divisor).astype(np.uint64))
    quotient, rest = (each.astype(np.int64) for each in magnitudes)
    return (
        jnp.where((dividend < 0) != (divisor < 0), -quotient, quotient),
        jnp.where(dividend < 0, -rest, rest),
    )


def is_emulated(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8 and client.backend().emulates_int64


def quotient(dividend: Array, divisor: Array) -> Array:
    pair = jnp.broadcast_arrays(dividend, divisor)
    return by_estimates(*pair)[0] if is_emulated(dividend.dtype) else lax.div(*pair)


def remainder(dividend: Array, divisor: Array) -> Array:
    pair = jnp.broadcast_arrays(dividend, divisor)
    return by_estimates(*pair)[1] if is_emulated(dividend.dtype) else lax.rem(*pair)


def floored_by_counts(total: Array, counts: Array) -> Array:
    """`total // counts`, where the counts are positive."""
    if not is_emulated(total.dtype):
        return total // counts
    truncated, rest = by_estimates(*jnp.broadcast_arrays(total, counts.astype(total.dtype)))
    return truncated - (rest < 0)


def greatest_common_divisor(left: Array, right: Array) -> Array:
    if not is_emulated(left.dtype):
        return jnp.gcd(left, right)

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        first, second = pair
        is_done = second == 0
        rest = _unsigned(first, second)[1]
        return jnp.where(is_done, first, second), jnp.where(is_done, second, rest)

    first, second = (abs(each).astype(np.uint64) for each in jnp.broadcast_arrays(left, right))
    found = lax.while_loop(lambda pair: (pair[1] != 0).any(), step, (first, second))[0]
    return found.astype(left.dtype)
