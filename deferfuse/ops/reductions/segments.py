"""Reductions over consecutive stretches of an axis."""

from dataclasses import dataclass

import jax.numpy as jnp
import torch
from jax import Array, lax

from deferfuse.ops import dtypes, ranges
from deferfuse.ops.indexing.scatters import SCATTERS, identity_of
from deferfuse.ops.indexing.selections import Selection, elements_along, positions_along
from deferfuse.ops.pointwise.division import divide
from deferfuse.ops.reductions.searching import insertion_points
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


@dataclass(frozen=True)
class _Segments:
    axis: int
    lengths: Array  # broadcasts against the reduced array
    owners: Array  # each element's segment, which is out of range if it has none

    @classmethod
    def of(cls, data: Array, lengths: Array | None, offsets: Array | None) -> "_Segments":
        if offsets is None:
            assert lengths is not None
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        axis = offsets.ndim - 1
        places = positions_along(data.shape[: axis + 1], axis)
        offsets = dtypes.cast(offsets, places.dtype)
        owners = _with_rank(insertion_points(offsets, places, right=True) - 1, data.ndim)
        lengths = _with_rank(jnp.diff(offsets), data.ndim)
        return cls(axis, lengths, jnp.broadcast_to(owners, data.shape))

    @property
    def count(self) -> int:
        return self.lengths.shape[self.axis]

    def reduce(self, reduction: str, data: Array, initial: Array | None = None) -> Array:
        shape = (*data.shape[: self.axis], self.count, *data.shape[self.axis + 1 :])
        start = identity_of(reduction, data.dtype) if initial is None else initial
        members = Selection.along(shape, self.axis, self.owners)
        return members.combine(SCATTERS[reduction], jnp.full(shape, start, data.dtype), data)

    def spread(self, reduced: Array) -> Array:
        """Give each element its segment's value, or 0."""
        owners = jnp.clip(self.owners, 0, self.count - 1)
        return jnp.where(owners == self.owners, elements_along(reduced, self.axis, owners), 0)

    def count_others(self, marked: Array) -> Array:
        marked = dtypes.cast(marked, dtypes.INT32)
        return self.spread(self.reduce("sum", marked)) - marked


def _is_well_formed(arguments: Arguments) -> bool:
    """The meta kernel checks none of this. A declined call gets its error from the CPU."""
    data, offsets = arguments["data"], arguments["offsets"]
    bounds = arguments["lengths"] if offsets is None else offsets
    return (
        bounds is not None
        and arguments["indices"] is None
        and arguments["reduce"] in ("sum", "mean", "prod", "max", "min", "amax", "amin")
        and data.is_floating_point()
        and bounds.dtype in (torch.int32, torch.int64)
        and 0 < bounds.ndim <= data.ndim
        and arguments["axis"] == bounds.ndim - 1
        and bounds.shape[:-1] == data.shape[: bounds.ndim - 1]
    )


def _lengths_add_up(call: Arguments) -> ranges.Verdict:
    lengths, size = call["lengths"], call["data"].shape[call["axis"]]
    if call["offsets"] is not None or lengths is None or call["unsafe"]:
        return True
    verdict: ranges.Verdict = lengths.satisfies(
        lambda each: (each >= 0).all() and (each.sum(-1) == size).all()
    )
    return verdict


@lowering(
    aten.segment_reduce,
    accepts=_is_well_formed,
    shapes=Shapes.META,
    pads=True,
    checks=_lengths_add_up,
)
def segment_reduce(
    data: Array,
    reduction: str,
    *,
    lengths: Array | None,
    indices: None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Array | None,
    require: Require,
) -> Array:
    if offsets is None and lengths is not None and not unsafe:
        require(lengths >= 0, RuntimeError, "got a negative length")
        message = "got lengths that do not add up to the size of its axis"
        require(lengths.sum(-1) == data.shape[axis], RuntimeError, message)
    segments = _Segments.of(data, lengths, offsets)
    reduced = segments.reduce(reduction, data, initial)
    if reduction != "mean":
        return reduced
    divisors = segments.lengths if initial is None else jnp.maximum(segments.lengths, 1)
    return divide(reduced, dtypes.cast(divisors, reduced.dtype))


def _product_of_others(segments: _Segments, data: Array, initial: Array | None) -> Array:
    """Right for the elements that are 0 or NaN, which cannot be divided out of the product."""
    zeros, nans = data == 0, jnp.isnan(data)
    rest = segments.spread(segments.reduce("prod", jnp.where(zeros | nans, 1, data), initial))
    rest = jnp.where(segments.count_others(zeros) > 0, rest * 0, rest)
    return jnp.where(segments.count_others(nans) > 0, jnp.nan, rest)


@lowering(aten._segment_reduce_backward, shapes=Shapes.UNCHECKED, pads=True)
def segment_reduce_backward(
    gradient: Array,
    output: Array,
    data: Array,
    reduction: str,
    *,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Array | None,
) -> Array:
    gradient, output, data = map(dtypes.widen, (gradient, output, data))
    segments = _Segments.of(data, lengths, offsets)
    if reduction == "mean":
        gradient /= dtypes.cast(segments.lengths, gradient.dtype)
    gradient, output = segments.spread(gradient), segments.spread(output)
    if SCATTERS[reduction] is lax.scatter_add:
        return gradient
    if reduction == "prod":
        others = _product_of_others(segments, data, initial)
        return jnp.where((data == 0) | jnp.isnan(data), gradient * others, gradient * output / data)
    won = jnp.isnan(data) | (data == output)
    winners = dtypes.cast(segments.count_others(won) + 1, gradient.dtype)
    # The CPU shares out only a positive gradient among equal winners.
    return jnp.where(won, jnp.where(gradient > 0, gradient / winners, gradient), 0)
