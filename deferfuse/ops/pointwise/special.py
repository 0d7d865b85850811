"""Error, gamma and zeta functions."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from deferfuse.ops.pointwise.series import fitted
from deferfuse.ops.registry import aten, elementwise

_PRIMITIVES = {
    aten.erf: lax.erf,
    aten.erfc: lax.erfc,
}
for _op, _primitive in _PRIMITIVES.items():
    elementwise(_op, promotion="float")(_primitive)

# Terms of the zeta series that are added one by one, before the rest is estimated.
_ZETA_TERMS = 9
# B(2k) / (2k)!, for the Euler-Maclaurin formula.
_ZETA_CORRECTIONS = [
    bernoulli / math.factorial(2 * index)
    for index, bernoulli in enumerate(
        (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510), 1
    )
]
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600),
    (-1 / 540, -1 / 288, 1 / 378),
    (25 / 6048,),
)


@elementwise(aten.erfinv, promotion="float")
def inverse_erf(array: Array) -> Array:
    estimate = lax.erf_inv(array)
    # One Newton step wins back the digits that XLA loses in the tails.
    excess = lax.erfc(jnp.abs(estimate)) - (1 - jnp.abs(array))
    step = jnp.sign(array) * excess * lax.exp(estimate * estimate) * (math.sqrt(math.pi) / 2)
    return jnp.where((jnp.abs(array) > 0.5) & (jnp.abs(array) < 1), estimate + step, estimate)


@elementwise(aten.special_erfcx, promotion="float")
def scaled_erfc(array: Array) -> Array:
    tail = fitted(lambda known, x: known.erfcx(1 / x) / x, 1 / array, 0, 1) / array
    return jnp.where(array > 1, tail, lax.exp(array * array) * lax.erfc(array))


@elementwise(aten.special_log_ndtr, promotion="float")
def log_normal_distribution(array: Array) -> Array:
    scaled = array * math.sqrt(0.5)
    left_tail = lax.log(scaled_erfc(-scaled) / 2) - scaled * scaled
    return jnp.where(array < -1, left_tail, lax.log1p(-lax.erfc(scaled) / 2))


@elementwise(aten.special_ndtri, promotion="float")
def normal_quantile(array: Array) -> Array:
    return special.ndtri(array)


@elementwise(aten.special_entr, promotion="float")
def entropy(array: Array) -> Array:
    return jnp.where(array < 0, -math.inf, jnp.where(array == 0, 0, -array * lax.log(array)))


@elementwise(aten.lgamma, promotion="float")
def log_gamma(array: Array) -> Array:
    is_denormal = abs(array) < jnp.finfo(array.dtype).tiny
    return jnp.where(is_denormal, -lax.log(abs(array)), lax.lgamma(array))


@elementwise(aten.digamma, promotion="float")
def digamma(array: Array) -> Array:
    unbounded = (array == 0) | (array == math.inf)
    return jnp.where(unbounded, jnp.where(array == 0, -1 / array, array), lax.digamma(array))


def _zeta_series(exponent: Array, shift: Array) -> Array:
    def add_term(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        total, base, count = state
        adds = unfinished(base, count)
        return jnp.where(adds, total + base**-exponent, total), base + adds, count + 1

    def unfinished(base: Array, count: int) -> Array:
        # Far below 0 every float is an integer, and so a pole, to which adding 1 does nothing.
        return (count < _ZETA_TERMS) | ((base < _ZETA_TERMS) & (shift != lax.floor(shift)))

    total, base, _ = lax.while_loop(
        lambda state: jnp.any(unfinished(*state[1:])),
        add_term,
        (jnp.zeros_like(shift), shift, jnp.int32(0)),
    )
    term = base**-exponent
    total += base ** (1 - exponent) / (exponent - 1) + term / 2
    for index, correction in enumerate(_ZETA_CORRECTIONS):
        term *= (exponent + 2 * index) / base
        total += term * correction
        term *= (exponent + 2 * index + 1) / base
    return total


@elementwise(aten.special_zeta, promotion="float")
def zeta(exponent: Array, shift: Array) -> Array:
    exponent, shift = jnp.broadcast_arrays(exponent, shift)
    is_pole = (exponent == 1) | ((shift <= 0) & (shift == lax.floor(shift)))
    total = jnp.where(is_pole, math.inf, _zeta_series(jnp.minimum(exponent, 1e30), shift))
    return jnp.where(exponent < 1, math.nan, total)


def _trigamma(array: Array) -> Array:
    """As on the CPU, the reflection formula makes the poles below 0 large and finite."""
    reflects = array < 0.5
    direct = _zeta_series(jnp.full_like(array, 2), jnp.where(reflects, 1 - array, array))
    return jnp.where(reflects, (math.pi / lax.sin(math.pi * array)) ** 2 - direct, direct)


@elementwise(aten.polygamma, promotion="float")
def polygamma(order: int, array: Array) -> Array:
    if order < 2:
        return _trigamma(array) if order else digamma(array)
    exponent = jnp.asarray(order + 1, array.dtype)
    factorial = math.prod(map(float, range(1, order + 1)))
    return (-1) ** (order + 1) * factorial * zeta(exponent, array)


@elementwise(aten.polygamma_, promotion="float")
def polygamma_in_place(array: Array, order: int) -> Array:
    return polygamma(order, array)


def _gamma_near_mean(shape: Array, gap: Array, direction: int) -> Array:
    """Temme's expansion (DLMF 8.12) at shape * (1 + gap), for a large shape."""
    series = 1 + gap * (-2 / 3 + gap * (1 / 2 - gap * 2 / 5))
    ratio = jnp.where(jnp.abs(gap) < 0.01, series, 2 * (gap - lax.log1p(gap)) / (gap * gap))
    eta = gap * lax.sqrt(ratio)
    correction = sum(
        coefficient * eta**power / shape**order
        for order, row in enumerate(_TEMME)
        for power, coefficient in enumerate(row)
    )
    density = lax.exp(-shape * eta * eta / 2) * lax.rsqrt(2 * math.pi * shape)
    return lax.erfc(direction * eta * lax.sqrt(shape / 2)) / 2 + direction * density * correction


def _incomplete_gamma(shape: Array, point: Array, upper: bool) -> Array:
    at_bottom = (point == 0) | (shape == math.inf)
    at_top = ~at_bottom & (
        (shape < jnp.finfo(shape.dtype).tiny) & (point > 0) | (point == math.inf)
    )
    # As on the CPU, a NaN does not matter where the other argument decides.
    undefined = (shape < 0) | (point < 0) | (at_bottom & (shape == point))
    undefined |= jnp.isnan(shape + point) & ~(at_top | at_bottom)
    gap = (point - shape) / shape
    # Here XLA's series needs about sqrt(shape) terms, and loses digits.
    near_mean = (shape > 200) & (jnp.abs(gap) < 0.5)
    is_known = undefined | at_top | at_bottom | near_mean
    series = lax.igammac if upper else lax.igamma
    value = series(jnp.where(is_known, 1, shape), jnp.where(is_known, 1, point))
    value = jnp.where(near_mean, _gamma_near_mean(shape, gap, 1 if upper else -1), value)
    value = jnp.where(at_top | at_bottom, at_bottom if upper else at_top, value)
    return jnp.where(undefined, math.nan, value)


@elementwise(aten.igamma, promotion="float")
def lower_incomplete_gamma(shape: Array, point: Array) -> Array:
    return _incomplete_gamma(shape, point, upper=False)


@elementwise(aten.igammac, promotion="float")
def upper_incomplete_gamma(shape: Array, point: Array) -> Array:
    return _incomplete_gamma(shape, point, upper=True)
