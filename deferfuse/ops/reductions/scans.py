"""Running sums, products and extrema."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes
from deferfuse.ops.indexing.selections import positions_along
from deferfuse.ops.reductions.sums import accumulable
from deferfuse.ops.registry import Shapes, aten, lowering
from deferfuse.ops.sizes import axis_of

Pair = tuple[Array, Array]


@lowering(aten.cumsum, shapes=Shapes.COPIED, pads=True)
def cumsum(array: Array, dim: int, *, result: ArrayType) -> Array:
    return lax.cumsum(jnp.atleast_1d(accumulable(array, result)), axis_of(array, dim))


@lowering(aten.cumprod, shapes=Shapes.COPIED, pads=True)
def cumprod(array: Array, dim: int, *, result: ArrayType) -> Array:
    return lax.cumprod(jnp.atleast_1d(accumulable(array, result)), axis_of(array, dim))


@lowering(aten.logcumsumexp, aten._logcumsumexp, pads=True)
def logcumsumexp(array: Array, dim: int) -> Array:
    array = jnp.atleast_1d(dtypes.widen(array))
    running: Array = lax.associative_scan(jnp.logaddexp, array, axis=axis_of(array, dim))
    return running


def _running_best(beats: Callable[[Array, Array], Array], array: Array, dim: int) -> Pair:
    """Of equal elements, and of NaNs, the last wins."""

    def better(earlier: Pair, later: Pair) -> Pair:
        wins = jnp.isnan(later[0]) | beats(later[0], earlier[0])
        return lax.select(wins, later[0], earlier[0]), lax.select(wins, later[1], earlier[1])

    array, axis = jnp.atleast_1d(array), axis_of(array, dim)
    best: Pair = lax.associative_scan(
        better, (array, positions_along(array.shape, axis)), axis=axis
    )
    return best


@lowering(aten.cummax, shapes=Shapes.COPIED, pads=True)
def cummax(array: Array, dim: int) -> Pair:
    return _running_best(lax.ge, array, dim)


@lowering(aten.cummin, shapes=Shapes.COPIED, pads=True)
def cummin(array: Array, dim: int) -> Pair:
    return _running_best(lax.le, array, dim)
