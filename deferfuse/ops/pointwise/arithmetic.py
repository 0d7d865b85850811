"""Elementwise arithmetic."""

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.registry import PLAIN_EXPONENTS, Arguments, aten, elementwise

# The default, an int, costs no multiplication. A learning rate that passes 1.0 compiles nothing.
_DEFAULT_ALPHA = {"alpha": (1,)}
_DEFAULT_VALUE = {"value": (1,)}
# The exponents for which the CPU, too, avoids the general power function.
_PLAIN_EXPONENTS = {"exponent": (*PLAIN_EXPONENTS, *map(float, PLAIN_EXPONENTS))}


def _scaled(array: Array, alpha: Array | int) -> Array:
    return array if isinstance(alpha, int) else array * alpha


@elementwise(
    aten.add,
    special=_DEFAULT_ALPHA,
    accumulates=True,
    range=ranges.at_corners(
        lambda left, right, alpha: left + alpha * right, "self", "other", "alpha"
    ),
)
def add(left: Array, right: Array, *, alpha: Array | int) -> Array:
    return left + _scaled(right, alpha)


@elementwise(
    aten.sub,
    special=_DEFAULT_ALPHA,
    range=ranges.at_corners(
        lambda left, right, alpha: left - alpha * right, "self", "other", "alpha"
    ),
)
def subtract(left: Array, right: Array, *, alpha: Array | int) -> Array:
    return left - _scaled(right, alpha)


@elementwise(
    aten.rsub,
    special=_DEFAULT_ALPHA,
    range=ranges.at_corners(
        lambda left, right, alpha: right - alpha * left, "self", "other", "alpha"
    ),
)
def subtract_from(left: Array, right: Array, *, alpha: Array | int) -> Array:
    return right - _scaled(left, alpha)


@elementwise(aten.mul, range=ranges.at_corners(lambda left, right: left * right, "self", "other"))
def multiply(left: Array, right: Array) -> Array:
    return left * right


@elementwise(aten.addcmul, special=_DEFAULT_VALUE)
def add_product(base: Array, left: Array, right: Array, *, value: Array | int) -> Array:
    return base + _scaled(left, value) * right


@elementwise(aten.addcdiv, special=_DEFAULT_VALUE)
def add_quotient(base: Array, left: Array, right: Array, *, value: Array | int) -> Array:
    return base + _scaled(left, value) / right


@elementwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    # Step from the nearer end, so that weights 0 and 1 are exact.
    near_start = abs(weight) < 0.5
    step = jnp.where(near_start, weight, weight - 1)
    return jnp.where(near_start, start, end) + step * (end - start)


@elementwise(aten.neg, range=ranges.at_corners(lambda each: -each, "self"))
def negate(array: Array) -> Array:
    return -array


def _magnitudes(call: Arguments) -> ranges.Range:
    given = call["self"].range
    return ranges.between(max(0, given.low, -given.high), max(given.high, -given.low))


@elementwise(aten.abs, range=_magnitudes)
def absolute(array: Array) -> Array:
    return jnp.abs(array)


@elementwise(aten.sign, aten.sgn)
def sign(array: Array) -> Array:
    if dtypes.is_complex(array.dtype):
        size = jnp.abs(array)
        return jnp.where(size == 0, 0, lax.complex(array.real / size, array.imag / size))
    # Unlike XLA's, the CPU's sign of NaN is 0.
    return (array > 0).astype(dtypes.INT32) - (array < 0)


@elementwise(aten.reciprocal, promotion="float")
def reciprocal(array: Array) -> Array:
    return 1 / array


@elementwise(aten.sqrt, promotion="float")
def square_root(array: Array) -> Array:
    return lax.sqrt(array)


@elementwise(aten.rsqrt, promotion="float")
def reciprocal_square_root(array: Array) -> Array:
    return lax.rsqrt(array)


def _plain_power(base: Array, exponent: float) -> Array:
    if abs(exponent) == 0.5:
        return lax.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    return base if exponent == 1 else lax.integer_pow(base, int(exponent))


def _integer_power(base: Array, exponent: Array) -> Array:
    """Square and multiply over every bit, so that an overflow wraps as it does on the CPU."""

    def take_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    base, exponent = jnp.broadcast_arrays(base, exponent)
    # Only 1 and -1 have a negative power that is not 0, and its parity decides it.
    start = jnp.ones_like(base), base, jnp.where(exponent < 0, exponent & 1, exponent)
    product, _, _ = lax.while_loop(lambda state: jnp.any(state[2]), take_bit, start)
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, product)


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, promotion="compare")
def power(base: Array, exponent: Array) -> Array:
    if base.dtype == dtypes.BOOL:
        return base | ~exponent
    if jnp.iscomplexobj(base):
        # XLA's own squares the base, which overflows, and has no powers of zero.
        vanishes = (base == 0) & (exponent.real > 0)
        return jnp.where(vanishes | (exponent == 0), ~vanishes, jnp.exp(exponent * jnp.log(base)))
    if dtypes.is_inexact(base.dtype):
        return jnp.power(base, exponent)
    return _integer_power(base, exponent)


@elementwise(aten.pow.Tensor_Scalar, promotion="compare", special=_PLAIN_EXPONENTS)
def power_of_number(base: Array, exponent: Array | float, *, result: ArrayType) -> Array:
    if not isinstance(exponent, int | float):
        return power(base, exponent)
    # A static exponent took no part in promotion.
    if base.dtype == dtypes.BOOL or (
        isinstance(exponent, float) and not dtypes.is_inexact(base.dtype)
    ):
        base = dtypes.cast(base, dtypes.computation_dtype(result.dtype))
    return _plain_power(base, exponent)


@elementwise(aten.hypot, promotion="float")
def hypotenuse(left: Array, right: Array) -> Array:
    return jnp.hypot(left, right)
