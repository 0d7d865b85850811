"""Orthogonal polynomials, whose degree is a tensor."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops.registry import aten, elementwise

# Above this degree a Chebyshev polynomial is quicker by its trigonometric form.
_MOST_CHEBYSHEV_STEPS = 8
# The CPU gives NaN for a Hermite polynomial above these degrees, by the size of the dtype.
_MOST_HERMITE_STEPS = {4: 128, 8: 512}


def _recur(first: Array, degree: Array, following: Callable[[Array, Array, Array], Array]) -> Array:
    """P(degree), where P(0) is 1, P(1) is `first` and P(k + 1) is following(k, P(k), P(k - 1))."""
    first, degree = jnp.broadcast_arrays(first, jnp.trunc(degree))

    def unfinished(index: Array, newer: Array) -> Array:
        return (index < degree) & ~jnp.isnan(newer)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, newer, older = state
        value = following(index.astype(first.dtype), newer, older)
        return index + 1, jnp.where(unfinished(index, newer), value, newer), newer

    start = jnp.int32(1), first, jnp.ones_like(first)
    _, value, _ = lax.while_loop(lambda state: jnp.any(unfinished(*state[:2])), advance, start)
    return jnp.where(degree >= 1, value, (degree == 0).astype(first.dtype))


def _chebyshev(
    point: Array, degree: Array, first: Array, wave: Callable[[Array], Array], offset: float
) -> Array:
    """The kind whose value at cos(a) is wave((degree + offset) * a) / wave(offset * a)."""
    degree = jnp.where(jnp.isfinite(degree), jnp.trunc(degree), -1)
    by_angle = (jnp.abs(point) < 1) & (degree > _MOST_CHEBYSHEV_STEPS)
    stepped = _recur(
        first, jnp.where(by_angle, 0, degree), lambda _, newer, older: 2 * point * newer - older
    )
    angle = lax.acos(point)
    return jnp.where(by_angle, wave((degree + offset) * angle) / wave(offset * angle), stepped)


@elementwise(aten.special_chebyshev_polynomial_t, promotion="float")
def chebyshev_t(point: Array, degree: Array) -> Array:
    return _chebyshev(point, degree, point, lax.cos, 0)


@elementwise(aten.special_chebyshev_polynomial_u, promotion="float")
def chebyshev_u(point: Array, degree: Array) -> Array:
    return _chebyshev(point, degree, 2 * point, lax.sin, 1)


@elementwise(aten.special_chebyshev_polynomial_v, promotion="float")
def chebyshev_v(point: Array, degree: Array) -> Array:
    return _chebyshev(point, degree, 2 * point - 1, lax.cos, 0.5)


@elementwise(aten.special_chebyshev_polynomial_w, promotion="float")
def chebyshev_w(point: Array, degree: Array) -> Array:
    return _chebyshev(point, degree, 2 * point + 1, lax.sin, 0.5)


@elementwise(aten.special_shifted_chebyshev_polynomial_t, promotion="float")
def shifted_chebyshev_t(point: Array, degree: Array) -> Array:
    return chebyshev_t(2 * point - 1, degree)


@elementwise(aten.special_shifted_chebyshev_polynomial_u, promotion="float")
def shifted_chebyshev_u(point: Array, degree: Array) -> Array:
    return chebyshev_u(2 * point - 1, degree)


@elementwise(aten.special_shifted_chebyshev_polynomial_v, promotion="float")
def shifted_chebyshev_v(point: Array, degree: Array) -> Array:
    return chebyshev_v(2 * point - 1, degree)


@elementwise(aten.special_shifted_chebyshev_polynomial_w, promotion="float")
def shifted_chebyshev_w(point: Array, degree: Array) -> Array:
    return chebyshev_w(2 * point - 1, degree)


def _hermite(point: Array, degree: Array, scale: int) -> Array:
    too_high = jnp.trunc(degree) > _MOST_HERMITE_STEPS[point.dtype.itemsize]
    value = _recur(
        scale * point,
        jnp.where(too_high, 0, degree),
        lambda index, newer, older: scale * point * newer - scale * index * older,
    )
    return jnp.where(too_high, math.nan, value)


@elementwise(aten.special_hermite_polynomial_h, promotion="float")
def physicists_hermite(point: Array, degree: Array) -> Array:
    return _hermite(point, degree, 2)


@elementwise(aten.special_hermite_polynomial_he, promotion="float")
def probabilists_hermite(point: Array, degree: Array) -> Array:
    return _hermite(point, degree, 1)


@elementwise(aten.special_laguerre_polynomial_l, promotion="float")
def laguerre(point: Array, degree: Array) -> Array:
    def following(index: Array, newer: Array, older: Array) -> Array:
        return ((2 * index + (1 - point)) * newer - index * older) / (index + 1)

    return _recur(1 - point, degree, following)


@elementwise(aten.special_legendre_polynomial_p, promotion="float")
def legendre(point: Array, degree: Array) -> Array:
    def following(index: Array, newer: Array, older: Array) -> Array:
        return ((2 * index + 1) * point * newer - index * older) / (index + 1)

    return _recur(point, degree, following)
