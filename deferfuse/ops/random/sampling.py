"""Draws that take a search or several attempts, and the gradients of reparameterized ones."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import xlog1py, xlogy

from deferfuse.graph.arrays import Sizes
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.random import random_bits
from deferfuse.ops.reductions.searching import insertion_points
from deferfuse.ops.reductions.sorting import largest_positions
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering

# Each attempt succeeds three times in four, so only a parameter that is not finite gets this far.
_MOST_ATTEMPTS = 64
# Counts with a smaller mean are found by adding up probabilities, and never reach _MOST_COUNTED.
_LARGE_MEAN = 10
_MOST_COUNTED = 52
_MOST_FRACTION_TERMS = 4096


def _first_accepted(
    propose: Callable[[Array, Array], tuple[Array, Array]], like: Array, seed: Array
) -> Array:
    """Rejection sampling. `propose` turns two seeds into candidates and whether each is refused."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, values, pending = state
        candidates, refused = propose(
            random_bits.stream(seed, 2 * number + 1), random_bits.stream(seed, 2 * number + 2)
        )
        return number + 1, jnp.where(pending, candidates, values), pending & refused

    start = jnp.uint32(0), like, jnp.ones(like.shape, bool)
    return lax.while_loop(
        lambda state: (state[0] < _MOST_ATTEMPTS) & state[2].any(), attempt, start
    )[1]


def _gamma_parts(concentration: Array, seed: Array) -> tuple[Array, Array]:
    """A gamma variate is `first * exp(second)`, by the method of Marsaglia and Tsang.

    The second part is kept as a logarithm, since it underflows for a small concentration.
    """
    shape, dtype = concentration.shape, concentration.dtype
    small = concentration < 1
    center = concentration + small - 1 / 3

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        normal = random_bits.standard_normal(first, shape, dtype)
        step = normal * lax.rsqrt(9 * center)
        # This is 1 - v + log(v) for v = (1 + step) ** 3, without the ones that cancel.
        excess = 3 * (jnp.log1p(step) - step) - step * step * (3 + step)
        level = jnp.log(random_bits.open_unit(second, shape, dtype))
        refused = (step <= -1) | (level >= normal * normal / 2 + center * excess)
        return center * (1 + step) ** 3, refused

    shrinkage = jnp.log(random_bits.open_unit(seed, shape, dtype)) / concentration
    return _first_accepted(propose, center, seed), jnp.where(small, shrinkage, 0)


@lowering(aten._standard_gamma, pads=True)
def gamma(concentration: Array, *, seed: Array) -> Array:
    variate, shrinkage = _gamma_parts(dtypes.widen(concentration), seed)
    return jnp.maximum(variate * jnp.exp(shrinkage), float(jnp.finfo(concentration.dtype).tiny))


@lowering(aten._sample_dirichlet, pads=True)
def dirichlet(concentration: Array, *, seed: Array) -> Array:
    variate, shrinkage = _gamma_parts(jnp.atleast_1d(dtypes.widen(concentration)), seed)
    limits = jnp.finfo(concentration.dtype)
    shares = jax.nn.softmax(jnp.maximum(jnp.log(variate) + shrinkage, float(limits.min)), axis=-1)
    return jnp.clip(shares, float(limits.tiny), 1 - float(limits.epsneg))


def _continued_fraction(term: Callable[[Array], tuple[Array, Array]], size: Array) -> Array:
    """1 / (1 + a0 / (1 + b0 / (1 + a1 / ...))), where `term(k)` gives (ak, bk).

    Those of the incomplete beta function converge within about sqrt(size) terms.
    """
    largest = jnp.max(jnp.where(jnp.isfinite(size), size, 0), initial=0)
    count = jnp.minimum(24 + 2 * jnp.sqrt(largest), _MOST_FRACTION_TERMS).astype(np.int32)

    def enclose(index: Array, tail: Array) -> Array:
        outer, inner = term((count - 1 - index).astype(size.dtype))
        return 1 + outer / (1 + inner / tail)

    return 1 / lax.fori_loop(np.int32(0), count, enclose, jnp.ones_like(size))


@lowering(aten._dirichlet_grad, pads=True)
def dirichlet_gradient(sample: Array, concentration: Array, total: Array) -> Array:
    """-(d cdf / d concentration) / pdf / (1 - sample), for the beta distribution of each share.

    This is the exact derivative, which the CPU approximates to about three digits.
    """
    rest = total - concentration
    # The fraction converges below the mean. Above it, the other tail is used.
    flipped = sample * (total + 2) > concentration + 1
    point = jnp.where(flipped, 1 - sample, sample)

    def fraction(own: Array) -> Array:
        first, second = jnp.where(flipped, rest, own), jnp.where(flipped, own, rest)

        def term(index: Array) -> tuple[Array, Array]:
            base = first + 2 * index
            odd = -(first + index) / base * (first + second + index) / (base + 1)
            even = (index + 1) / (base + 1) * (second - index - 1) / (base + 2)
            return odd * point, even * point

        return _continued_fraction(term, total)

    value, slope = jax.jvp(fraction, (concentration,), (jnp.ones_like(concentration),))
    logarithmic = jnp.log(sample) + lax.digamma(total) - lax.digamma(concentration + ~flipped)
    return (value * logarithmic + slope) * sample / jnp.where(flipped, rest, -concentration)


@lowering(aten._standard_gamma_grad, pads=True)
def gamma_gradient(concentration: Array, sample: Array) -> Array:
    """The exact derivative, which the CPU approximates to about three digits."""
    return lax.random_gamma_grad(dtypes.widen(concentration), dtypes.widen(sample))


def _count_by_inversion(first: Array, ratio: Callable[[Array], Array], seed: Array) -> Array:
    """`first` is the probability of 0, and `ratio(k)` that of k over that of k - 1."""
    level = random_bits.unit(seed, first.shape, first.dtype)

    def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, total = state
        mass *= ratio(index.astype(first.dtype))
        # Rounding may leave the total short of the level for good.
        passes = (level >= total) & (mass > total * float(jnp.finfo(first.dtype).epsneg))
        return count + passes, mass, total + mass

    start = jnp.zeros_like(first), first, first
    return lax.fori_loop(jnp.int32(1), jnp.int32(_MOST_COUNTED), step, start)[0]


def _log_poisson(count: Array, mean: Array, excess: Array) -> Array:
    """The log probability of `count`, which is `mean + excess`, with no large terms that cancel."""
    stirling = jnp.where(
        count < 16,
        lax.lgamma(count + 1) - xlogy(count, count) + count,
        jnp.log(2 * math.pi * count) / 2 + (1 / 12 - 1 / (360 * count * count)) / count,
    )
    return excess - xlog1py(count, excess / mean) - stirling


def _count_by_rejection(
    center: Array, tail: Array, width: Array, log_ratio: Callable[[Array], Array], seed: Array
) -> Array:
    """Hörmann's transformed rejection. `log_ratio` sets a count's probability against the hat."""
    shape, dtype = center.shape, center.dtype

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        position = random_bits.open_unit(first, shape, dtype) - 0.5
        margin = 0.5 - jnp.abs(position)
        count = jnp.floor((2 * tail / margin + width) * position + center)
        level = random_bits.open_unit(second, shape, dtype) / (tail / (margin * margin) + width)
        return count, (count < 0) | (jnp.log(level) > log_ratio(count))

    return _first_accepted(propose, center, seed)


@lowering(aten.poisson, pads=True, checks=lambda call: call["self"].lies_in(0, np.inf))
def poisson(rate: Array, *, seed: Array, require: Require) -> Array:
    require(rate >= 0, RuntimeError, "got an invalid Poisson rate, expected it to be non-negative")
    rate = dtypes.widen(rate)
    few = _count_by_inversion(jnp.exp(-rate), lambda count: rate / count, seed)
    mean = jnp.maximum(rate, _LARGE_MEAN)
    width = 0.931 + 2.53 * jnp.sqrt(mean)
    scale = jnp.log(1.1239 + 1.1328 / (width - 3.4))
    many = _count_by_rejection(
        mean + 0.43,
        0.02483 * width - 0.059,
        width,
        lambda count: _log_poisson(count, mean, count - mean) - scale,
        seed,
    )
    return jnp.where(rate < _LARGE_MEAN, few, many)


def _many_successes(trials: Array, chance: Array, seed: Array) -> Array:
    mean = trials * chance
    deviation = jnp.sqrt(mean * (1 - chance))
    width = 1.15 + 2.53 * deviation

    def log_weight(count: Array) -> Array:
        # Up to a constant, successes and failures are two Poisson counts with a known sum.
        failures = _log_poisson(trials - count, trials - mean, mean - count)
        return jnp.where(
            count > trials, -np.inf, _log_poisson(count, mean, count - mean) + failures
        )

    scale = log_weight(jnp.floor(mean + chance)) + jnp.log((2.83 + 5.1 / width) * deviation)
    tail = 0.0248 * width - 0.0873 + 0.01 * chance
    return _count_by_rejection(
        mean + 0.5, tail, width, lambda count: log_weight(count) - scale, seed
    )


@lowering(aten.binomial, pads=True)
def binomial(trials: Array, probability: Array, *, seed: Array) -> Array:
    trials, probability = jnp.broadcast_arrays(dtypes.widen(trials), dtypes.widen(probability))
    trials = jnp.maximum(trials, 0)
    chance = jnp.maximum(jnp.minimum(probability, 1 - probability), 0)
    few = _count_by_inversion(
        jnp.exp(trials * jnp.log1p(-chance)),
        lambda count: jnp.maximum(trials - count + 1, 0) / count * chance / (1 - chance),
        seed,
    )
    is_small = trials * chance < _LARGE_MEAN
    many = _many_successes(
        jnp.where(is_small, 2 * _LARGE_MEAN, trials), jnp.where(is_small, 0.5, chance), seed
    )
    rarer = jnp.where(is_small, few, many)
    return jnp.where(probability > 0.5, trials - rarer, rarer)


def _with_replacement(weights: Array, shape: Sizes, seed: Array) -> Array:
    # A parallel sum rounds each prefix in its own way, which could give a zero weight a share.
    bounds = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0), axis=1)
    levels = random_bits.unit(seed, shape, weights.dtype) * bounds[:, -1:]
    found = insertion_points(bounds, levels, right=True)
    return jnp.minimum(found, weights.shape[1] - 1)


def _are_weights(call: Arguments) -> ranges.Verdict:
    verdict: ranges.Verdict = call["self"].satisfies(
        lambda each: ((each >= 0) & (each < np.inf)).all() and each.any(-1).all()
    )
    return verdict


@lowering(
    aten.multinomial,
    shapes=Shapes.COPIED,
    pads=True,
    checks=_are_weights,
    range=lambda call: ranges.between(0, call["self"].shape[-1] - 1),
)
def multinomial(
    weights: Array, count: int, replacement: bool, *, seed: Array, require: Require
) -> Array:
    weights = jnp.atleast_2d(dtypes.widen(weights))
    require(
        (weights >= 0) & (weights < np.inf),
        RuntimeError,
        "found that the probability tensor contains either `inf`, `nan` or element < 0",
    )
    largest = weights.max(axis=1, keepdims=True)
    require(
        largest != 0,
        RuntimeError,
        "got an invalid multinomial distribution (sum of probabilities <= 0)",
    )
    weights /= largest
    if replacement and count != 1:
        return _with_replacement(weights, (weights.shape[0], count), seed)
    # Each category waits an exponential time at its own rate, and the earliest are chosen.
    speeds = weights / -jnp.log(random_bits.open_unit(seed, weights.shape, weights.dtype))
    return lax.argmax(speeds, 1, np.int32) if count == 1 else largest_positions(speeds, count)
