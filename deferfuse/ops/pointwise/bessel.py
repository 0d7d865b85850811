"""Bessel and Airy functions. Each is split into its singular or oscillating part and a series."""

import cmath
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.ops.pointwise.series import fitted
from deferfuse.ops.registry import aten, elementwise

# Where the series in the argument hands over to the series in its reciprocal.
_WAVES_FROM = 4.0
_DECAY_FROM = 2.0
_AIRY_WAVES_FROM = 3.5
_AIRY_DECAY_FROM = 2.1


def _hankel(order: float, array: Array) -> Array:
    """J + iY, for large arguments."""
    envelope = fitted(
        lambda known, x: known.hankel1e(order, 1 / x) / np.sqrt(x), 1 / array, 0, 1 / _WAVES_FROM
    )
    return envelope * lax.rsqrt(array) * lax.complex(lax.cos(array), lax.sin(array))


def _first_kind(order: int, array: Array) -> Array:
    size = jnp.abs(array)
    near = fitted(
        lambda known, x: known.jv(order, np.sqrt(x)) / x ** (order / 2),
        size * size,
        0,
        _WAVES_FROM**2,
    )
    value = jnp.where(size < _WAVES_FROM, near * size**order, _hankel(order, size).real)
    return jnp.where(array < 0, -value, value) if order else value


def _second_kind(order: int, array: Array) -> Array:
    smooth = fitted(
        lambda known, x: (
            (known.yv(order, np.sqrt(x)) - np.log(x) / math.pi * known.jv(order, np.sqrt(x)))
            * x ** (order / 2)
        ),
        array * array,
        0,
        _WAVES_FROM**2,
    )
    near = smooth / array**order + 2 / math.pi * lax.log(array) * _first_kind(order, array)
    value = jnp.where(array < _WAVES_FROM, near, _hankel(order, array).imag)
    return jnp.where(array == 0, -math.inf, value)


def _scaled_decay(order: float, array: Array) -> Array:
    """K * exp(x), for large arguments."""
    return lax.rsqrt(array) * fitted(
        lambda known, x: known.kve(order, 1 / x) / np.sqrt(x), 1 / array, 0, 1 / _DECAY_FROM
    )


def _modified_second_kind(order: int, array: Array, scaled: bool) -> Array:
    sign = 1 if order else -1
    smooth = fitted(
        lambda known, x: (
            (known.kv(order, np.sqrt(x)) - sign * np.log(x) / 2 * known.iv(order, np.sqrt(x)))
            * x ** (order / 2)
        ),
        array * array,
        0,
        _DECAY_FROM**2,
    )
    near = smooth / array**order + sign * lax.log(array) * (i1 if order else i0)(array)
    far = _scaled_decay(order, array)
    near, far = (near * lax.exp(array), far) if scaled else (near, far * lax.exp(-array))
    return jnp.where(array == 0, math.inf, jnp.where(array < _DECAY_FROM, near, far))


@elementwise(aten.special_i0e, promotion="float")
def scaled_i0(array: Array) -> Array:
    return lax.bessel_i0e(array)


@elementwise(aten.special_i1e, promotion="float")
def scaled_i1(array: Array) -> Array:
    return lax.bessel_i1e(array)


@elementwise(aten.i0, aten.special_modified_bessel_i0, promotion="float")
def i0(array: Array) -> Array:
    return lax.exp(jnp.abs(array)) * lax.bessel_i0e(array)


@elementwise(aten.special_i1, aten.special_modified_bessel_i1, promotion="float")
def i1(array: Array) -> Array:
    return lax.exp(jnp.abs(array)) * lax.bessel_i1e(array)


@elementwise(aten.special_bessel_j0, promotion="float")
def j0(array: Array) -> Array:
    return _first_kind(0, array)


@elementwise(aten.special_bessel_j1, promotion="float")
def j1(array: Array) -> Array:
    return _first_kind(1, array)


@elementwise(aten.special_bessel_y0, promotion="float")
def y0(array: Array) -> Array:
    return _second_kind(0, array)


@elementwise(aten.special_bessel_y1, promotion="float")
def y1(array: Array) -> Array:
    return _second_kind(1, array)


@elementwise(aten.special_modified_bessel_k0, promotion="float")
def k0(array: Array) -> Array:
    return _modified_second_kind(0, array, scaled=False)


@elementwise(aten.special_modified_bessel_k1, promotion="float")
def k1(array: Array) -> Array:
    return _modified_second_kind(1, array, scaled=False)


@elementwise(aten.special_scaled_modified_bessel_k0, promotion="float")
def scaled_k0(array: Array) -> Array:
    return _modified_second_kind(0, array, scaled=True)


@elementwise(aten.special_scaled_modified_bessel_k1, promotion="float")
def scaled_k1(array: Array) -> Array:
    return _modified_second_kind(1, array, scaled=True)


@elementwise(aten.special_spherical_bessel_j0, promotion="float")
def spherical_j0(array: Array) -> Array:
    return jnp.where(jnp.isinf(array), 0, jnp.where(array == 0, 1, lax.sin(array) / array))


@elementwise(aten.special_airy_ai, promotion="float")
def airy(array: Array) -> Array:
    size = jnp.abs(array)
    phase, scale = 2 * size * lax.sqrt(size) / 3, lax.sqrt(size / 3)
    waves = scale * (_hankel(1 / 3, phase) * cmath.exp(1j * math.pi / 6)).real
    decay = scale / math.pi * _scaled_decay(1 / 3, phase) * lax.exp(-phase)
    near = fitted(lambda known, x: known.airy(x)[0], array, -_AIRY_WAVES_FROM, _AIRY_DECAY_FROM)
    return jnp.where(
        array < -_AIRY_WAVES_FROM, waves, jnp.where(array > _AIRY_DECAY_FROM, decay, near)
    )
