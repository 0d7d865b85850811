"""Histograms. Every bin includes its left edge, and the last one its right edge too."""

import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.indexing.factories import linspace
from deferfuse.ops.indexing.selections import index_dtype, occurrences, sum_into_rows
from deferfuse.ops.own_ops import define
from deferfuse.ops.pointwise.division import divide
from deferfuse.ops.reductions.extrema import amax, amin
from deferfuse.ops.reductions.searching import insertion_points
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering, rewrite

Pair = tuple[Array, Array]


OCCURRENCES = define(
    "occurrences(Tensor self, SymInt count) -> Tensor",
    lambda tensor, count: tensor.new_empty(count, dtype=torch.int64),
    lambda tensor, count: tensor.bincount(minlength=count),
)


def _counts(call: Arguments) -> ranges.Range:
    return ranges.between(0, call["self"].size)


@lowering(OCCURRENCES, shapes=Shapes.META, pads=True, range=_counts)
def count_occurrences(array: Array, count: int) -> Array:
    """`bincount`, once the range of its values has been read and checked."""
    return occurrences(count, array)


def _extent(values: Array) -> Pair:
    if values.size == 0:
        return jnp.zeros((), values.dtype), jnp.ones((), values.dtype)
    return amin(values).reshape(()), amax(values).reshape(())


def _usable_range(low: Array, high: Array, margin: float, require: Require) -> Pair:
    """Widen a range that is a single point by `margin` on each side."""
    require(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "got a range that is not finite")
    require(low <= high, RuntimeError, "got a range whose max is less than its min")
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _has_usable_range(call: Arguments) -> ranges.Verdict:
    """With equal bounds the range is that of the data, which may not be finite."""
    low, high = (call[name].range.low for name in ("min", "max"))
    return None if low == high else -math.inf < low < high < math.inf


@lowering(aten.histc, sizes={"bins"}, pads=True, checks=_has_usable_range, range=_counts)
def histc(array: Array, bins: int, low: Array, high: Array, *, require: Require) -> Array:
    values = dtypes.widen(array).ravel()
    if values.size:
        least, greatest = _extent(values)
        low, high = jnp.where(low == high, least, low), jnp.where(low == high, greatest, high)
    low, high = (
        dtypes.widen(dtypes.cast(each, array.dtype))
        for each in _usable_range(low, high, 1, require)
    )

    def rounded(value: Array) -> Array:
        return dtypes.widen(dtypes.cast(value, array.dtype))

    count = jnp.asarray(bins, values.dtype)
    scaled = rounded(divide(rounded(rounded(values - low) * count), rounded(high - low)))
    index = jnp.minimum(dtypes.cast(scaled, index_dtype(bins)), bins - 1)
    return occurrences(bins, jnp.where((values >= low) & (values <= high), index, bins))


@rewrite(aten.histc.default)
def histc_of_integers(tensor: torch.Tensor, *arguments: Any) -> Any:
    """The CPU refuses integers, but mixture-of-experts models pass them to every other device."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return NotImplemented
    return torch.histc(tensor.double(), *arguments).to(tensor.dtype)


@lowering(aten._histogramdd_bin_edges)
def bin_edges(
    points: Array,
    bins: list[int],
    *,
    range: list[float] | None,
    weight: Array | None,
    density: bool,
    require: Require,
) -> list[Array]:
    edges = []
    for axis, count in enumerate(bins):
        values = dtypes.widen(points[..., axis])
        if range is None:
            low, high = _extent(values)
        else:
            low, high = (jnp.asarray(each, values.dtype) for each in range[2 * axis :][:2])
        low, high = _usable_range(low, high, 0.5, require)
        even = linspace(low, high, None, result=ArrayType((count + 1,), points.dtype))
        edges.append(dtypes.cast(even, points.dtype))
    return edges


@lowering(aten._histogramdd_from_bin_tensors)
def histogram_between(
    points: Array, edges: list[Array], *, weight: Array | None, density: bool
) -> Array:
    shape = [each.size - 1 for each in edges]
    cells = math.prod(shape)
    points = points.reshape(points.size // len(edges), len(edges))
    cell, inside = jnp.zeros(len(points), index_dtype(cells)), jnp.ones(len(points), bool)
    for values, sequence, bins in zip(points.T, edges, shape, strict=True):
        cell = cell * bins + jnp.minimum(insertion_points(sequence, values, right=True), bins) - 1
        inside &= (values >= sequence[0]) & (values <= sequence[-1])
    cell = jnp.where(inside, cell, cells)
    sums = (
        occurrences(cells, cell) if weight is None else sum_into_rows(cells, cell, weight.ravel())
    )
    sums = dtypes.cast(sums, dtypes.computation_dtype(points.dtype)).reshape(shape)
    if not density:
        return sums
    return sums / sums.sum() / math.prod(jnp.ix_(*map(jnp.diff, edges)))


@lowering(aten._histogramdd_from_bin_cts)
def even_histogram(
    points: Array,
    bins: list[int],
    *,
    range: list[float] | None,
    weight: Array | None,
    density: bool,
    require: Require,
) -> Array:
    edges = bin_edges(points, bins, range=range, weight=weight, density=density, require=require)
    return histogram_between(points, edges, weight=weight, density=density)


@lowering(aten.histogram)
def histogram(
    array: Array,
    bins: Array | int,
    *,
    range: list[float] | None = None,
    weight: Array | None,
    density: bool,
    require: Require,
) -> Pair:
    points = array.reshape(array.size, 1)
    if isinstance(bins, int):
        (bins,) = bin_edges(
            points, [bins], range=range, weight=weight, density=density, require=require
        )
    return histogram_between(points, [bins], weight=weight, density=density), bins
