"""Ops on the parts of a number: sign, exponent, infinity and NaN, real and imaginary."""

import math

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes
from deferfuse.ops.pointwise.transcendental import exp2
from deferfuse.ops.registry import aten, elementwise, lowering


@elementwise(aten.isnan, promotion="compare")
def is_nan(array: Array) -> Array:
    return array != array


@elementwise(aten.isinf, promotion="compare")
def is_infinite(array: Array) -> Array:
    return jnp.isinf(array)


@elementwise(aten.isposinf, promotion="compare")
def is_positive_infinity(array: Array) -> Array:
    return jnp.isposinf(array)


@elementwise(aten.isneginf, promotion="compare")
def is_negative_infinity(array: Array) -> Array:
    return jnp.isneginf(array)


@elementwise(aten.signbit, promotion="compare")
def sign_bit(array: Array) -> Array:
    # A TPU cannot see the bits of a float64, and narrowing keeps the sign.
    return jnp.signbit(array.astype(dtypes.FLOAT32))


@elementwise(aten.copysign, promotion="float")
def copy_sign(size: Array, sign: Array) -> Array:
    return jnp.where(sign_bit(sign), -jnp.abs(size), jnp.abs(size))


@lowering(aten.nextafter, fuses=True)
def next_after(start: Array, toward: Array) -> Array:
    dtype = dtypes.promote(
        [each.dtype for each in (start, toward) if each.ndim], [start.dtype, toward.dtype]
    )
    return jnp.nextafter(dtypes.cast(start, dtype), dtypes.cast(toward, dtype))


@elementwise(aten.frexp.Tensor, promotion="float")
def split_exponent(array: Array) -> tuple[Array, Array]:
    return jnp.frexp(array)


@lowering(aten.ldexp, fuses=True)
def join_exponent(mantissa: Array, exponent: Array, *, result: ArrayType) -> Array:
    dtype = dtypes.computation_dtype(result.dtype)
    if dtypes.is_floating(mantissa.dtype) and not dtypes.is_inexact(exponent.dtype):
        return jnp.ldexp(dtypes.cast(mantissa, dtype), exponent)  # whose power cannot overflow
    # The CPU rounds a narrow power before it multiplies.
    power = dtypes.cast(exp2(dtypes.cast(exponent, dtype)), result.dtype)
    return dtypes.cast(mantissa, dtype) * dtypes.cast(power, dtype)


@lowering(aten.nan_to_num, runtime={"nan", "posinf", "neginf"}, fuses=True)
def replace_non_finite(array: Array, *replacements: Array | None) -> Array:
    if dtypes.is_complex(array.dtype):
        parts = (replace_non_finite(part, *replacements) for part in (array.real, array.imag))
        return lax.complex(*parts)
    if not dtypes.is_floating(array.dtype):
        return array
    limits = jnp.finfo(array.dtype)
    kinds = array != array, array == math.inf, array == -math.inf
    for kind, given, default in zip(kinds, replacements, (0, limits.max, limits.min), strict=True):
        array = jnp.where(
            kind, jnp.asarray(default if given is None else given, array.dtype), array
        )
    return array


@elementwise(aten.complex, promotion="float")
def make_complex(real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


@elementwise(aten.polar, promotion="float")
def from_polar(size: Array, angle: Array) -> Array:
    return lax.complex(size * lax.cos(angle), size * lax.sin(angle))


@elementwise(aten.angle, promotion="float")
def angle(array: Array) -> Array:
    if dtypes.is_complex(array.dtype):
        return lax.atan2(array.imag, array.real)
    return jnp.where(array < 0, math.pi, jnp.where(array != array, array, 0))


@elementwise(aten._conj_physical, aten.conj_physical_, aten.conj_physical.out)
def conjugate(array: Array) -> Array:
    return jnp.conj(array)
