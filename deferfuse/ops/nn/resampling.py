"""Weighted sums along one axis with fixed taps: what interpolation and adaptive pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.ops.dtypes import INT32

# More taps than this are gathered at once and reduced, to keep the graph small.
MOST_UNROLLED = 8


def along(vector: np.ndarray | Array, axis: int, rank: int) -> Array:
    """`vector`, shaped so that its first axis broadcasts along `axis` of an array of `rank`."""
    return jnp.asarray(vector).reshape(*vector.shape, *[1] * (rank - axis - vector.ndim))


def take(array: Array, positions: np.ndarray, axis: int) -> Array:
    """Fixed, valid `positions` along an axis, without a gather where they are regular."""
    size, flat = array.shape[axis], positions.ravel()
    shape = (*array.shape[:axis], *positions.shape, *array.shape[axis + 1 :])
    steps = np.unique(np.diff(flat))
    if len(steps) == 0 or (len(steps) == 1 and steps[0] > 0):
        step = int(steps[0]) if len(steps) else 1
        return lax.slice_in_dim(array, int(flat[0]), int(flat[-1]) + 1, step, axis).reshape(shape)
    if np.array_equal(flat, np.arange(size).repeat(flat.size // size)):
        return jnp.repeat(array, flat.size // size, axis).reshape(shape)
    index = (*[slice(None)] * axis, positions.astype(INT32))
    return array.at[index].get(mode="promise_in_bounds")


@dataclass(frozen=True)
class Taps:
    """Output i is the sum of weights[i, j] * input[positions[i, j]] over the j that are used."""

    positions: np.ndarray
    weights: np.ndarray
    # A weight of zero would not do, since it makes NaN of an infinity.
    used: np.ndarray

    @classmethod
    def dense(cls, positions: np.ndarray, weights: np.ndarray) -> "Taps":
        return cls(positions, weights, np.ones(positions.shape, bool))

    def transposed(self, size: int) -> "Taps":
        """The taps of the gradient, for an input of `size`. They spare it a scatter."""
        outputs, _ = np.nonzero(self.used)
        inputs = self.positions[self.used]
        order = np.argsort(inputs, kind="stable")
        counts = np.bincount(inputs, minlength=size)
        used = np.arange(max(counts.max(), 1)) < counts[:, None]
        positions, weights = np.zeros(used.shape, INT32), np.zeros(used.shape, self.weights.dtype)
        positions[used], weights[used] = outputs[order], self.weights[self.used][order]
        return Taps(positions, weights, used)

    def _terms(self, array: Array, axis: int, columns: int | slice) -> Array:
        terms = take(array, self.positions[:, columns], axis)
        weights, used = self.weights[:, columns], self.used[:, columns]
        if (weights[used] != 1).any():
            terms = terms * along(weights.astype(array.dtype), axis, terms.ndim)
        return terms if used.all() else jnp.where(along(used, axis, terms.ndim), terms, 0)

    def apply(self, array: Array, axis: int) -> Array:
        count = self.positions.shape[1]
        if count > MOST_UNROLLED:
            return jnp.sum(self._terms(array, axis, slice(None)), axis + 1)
        return reduce(jnp.add, (self._terms(array, axis, column) for column in range(count)))


def resample(array: Array, taps: Sequence[Taps]) -> Array:
    """Apply `taps` to the last axes, innermost first."""
    for offset, each in enumerate(reversed(taps), 1):
        array = each.apply(array, array.ndim - offset)
    return array


def resample_backward(gradient: Array, taps: Sequence[Taps], sizes: Sequence[int]) -> Array:
    pairs = zip(taps, sizes[-len(taps) :], strict=True)
    return resample(gradient, [each.transposed(size) for each, size in pairs])
