"""Exponentials, logarithms, and circular and hyperbolic functions."""

import math

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops import dtypes
from deferfuse.ops.registry import aten, elementwise

# Ops that XLA has under another name.
_PRIMITIVES = {
    aten.exp: lax.exp,
    aten.expm1: lax.expm1,
    aten.log: lax.log,
    aten.sin: lax.sin,
    aten.cos: lax.cos,
    aten.tan: lax.tan,
    aten.asin: lax.asin,
    aten.acos: lax.acos,
    aten.sinh: lax.sinh,
    aten.cosh: lax.cosh,
    aten.asinh: lax.asinh,
    aten.acosh: lax.acosh,
}
for _op, _primitive in _PRIMITIVES.items():
    elementwise(_op, promotion="float")(_primitive)


@elementwise(aten.tanh, promotion="float")
def tanh(array: Array) -> Array:
    if not dtypes.is_complex(array.dtype):
        return lax.tanh(array)
    # The TPU compiler aborts on a complex128 tanh. This is the addition formula, in real numbers.
    real, imaginary = lax.tanh(array.real), lax.tan(array.imag)
    scale = 1 + (real * imaginary) ** 2
    return lax.complex(
        real * (1 + imaginary**2) / scale, imaginary / lax.cosh(array.real) ** 2 / scale
    )


@elementwise(aten.exp2, promotion="float")
def exp2(array: Array) -> Array:
    # exp(x * log(2)), which is XLA's exp2, is not exact for whole numbers.
    return jnp.power(jnp.asarray(2, array.dtype), array)


@elementwise(aten.log2, promotion="float")
def log2(array: Array) -> Array:
    return _logarithm(array, 2)


@elementwise(aten.log10, promotion="float")
def log10(array: Array) -> Array:
    return _logarithm(array, 10)


def _logarithm(array: Array, base: int) -> Array:
    """Exact at powers of the base, since programs take the floor or the ceiling of it."""
    natural, scale = lax.log(array), 1 / math.log(base)
    if dtypes.is_complex(array.dtype):
        return lax.complex(natural.real * scale, natural.imag * scale)
    whole = jnp.round(natural * scale)
    is_power = jnp.power(jnp.asarray(base, array.dtype), whole) == array
    return jnp.where(is_power, whole, natural * scale)


@elementwise(aten.atan2, promotion="float")
def atan2(rise: Array, run: Array) -> Array:
    return jnp.arctan2(rise, run)


@elementwise(aten.sinc, promotion="float")
def sinc(array: Array) -> Array:
    angle = array * math.pi
    return jnp.where(array == 0, 1, lax.sin(angle) / angle)


@elementwise(aten.logaddexp, promotion="float")
def log_add_exp(left: Array, right: Array) -> Array:
    if not dtypes.is_complex(left.dtype):
        return jnp.logaddexp(left, right)
    # JAX would bring the imaginary part within one turn, and the CPU does not.
    rises = left.real < right.real
    high, low = jnp.where(rises, right, left), jnp.where(rises, left, right)
    return high + lax.log1p(lax.exp(low - high))


@elementwise(aten.logaddexp2, promotion="float")
def log_add_exp2(left: Array, right: Array) -> Array:
    return jnp.logaddexp2(left, right)


def _times_logarithm(factor: Array, argument: Array, logarithm: Array) -> Array:
    return jnp.where((factor == 0) & ~jnp.isnan(argument), 0, factor * logarithm)


@elementwise(aten.xlogy, promotion="float")
def times_log(factor: Array, argument: Array) -> Array:
    return _times_logarithm(factor, argument, lax.log(argument))


@elementwise(aten.special_xlog1py, promotion="float")
def times_log1p(factor: Array, argument: Array) -> Array:
    return _times_logarithm(factor, argument, lax.log1p(argument))


def _is_beside(array: Array, pole: int) -> Array:
    """XLA's complex functions square the distance to a pole, which underflows."""
    return (array.real == pole) & (array.imag != 0) & (abs(array.imag) < 1e-10)


def _moved(array: Array, by: int) -> Array:
    return lax.complex(array.real + by, array.imag)


@elementwise(aten.log1p, promotion="float")
def log1p(array: Array) -> Array:
    if not jnp.iscomplexobj(array):
        return lax.log1p(array)
    return jnp.where(_is_beside(array, -1), lax.log(_moved(array, 1)), lax.log1p(array))


@elementwise(aten.atanh, promotion="float")
def atanh(array: Array) -> Array:
    if not jnp.iscomplexobj(array):
        return lax.atanh(array)
    by_logs = (lax.log(_moved(array, 1)) - lax.log(_moved(-array, 1))) / 2
    return jnp.where(_is_beside(array, 1) | _is_beside(array, -1), by_logs, lax.atanh(array))


@elementwise(aten.atan, promotion="float")
def atan(array: Array) -> Array:
    if not jnp.iscomplexobj(array):
        return lax.atan(array)
    turned = atanh(lax.complex(-array.imag, array.real))
    return lax.complex(turned.imag, -turned.real)
