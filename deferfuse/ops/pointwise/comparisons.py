"""Comparisons, and the ops that choose between elements."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.registry import Arguments, Shapes, aten, elementwise, lowering


@elementwise(aten.eq, promotion="compare")
def equal(left: Array, right: Array) -> Array:
    return left == right


@elementwise(aten.ne, promotion="compare")
def not_equal(left: Array, right: Array) -> Array:
    return left != right


@elementwise(aten.lt, promotion="compare")
def less(left: Array, right: Array) -> Array:
    return left < right


@elementwise(aten.le, promotion="compare")
def less_or_equal(left: Array, right: Array) -> Array:
    return left <= right


@elementwise(aten.gt, promotion="compare")
def greater(left: Array, right: Array) -> Array:
    return left > right


@elementwise(aten.ge, promotion="compare")
def greater_or_equal(left: Array, right: Array) -> Array:
    return left >= right


def _extreme_of(choose: Callable[..., float], bound: str) -> Callable[[Arguments], Any]:
    """`maximum` and `clamp_min` name their second operands differently."""
    return lambda call: ranges.at_corners(choose, "self", bound if bound in call else "other")(call)


def _clamped(call: Arguments) -> ranges.Range | None:
    low, high = (call.get(name, call.get(f"{name}_val")) for name in ("min", "max"))
    whole = ranges.any_of(call["result"].dtype)
    bounds = {
        "low": whole.low if low is None else low,
        "high": whole.high if high is None else high,
    }
    rule = ranges.at_corners(lambda each, low, high: min(max(each, low), high), "self", *bounds)
    return rule({**call, **bounds})


@elementwise(aten.maximum, aten.clamp_min, promotion="compare", range=_extreme_of(max, "min"))
def maximum(left: Array, right: Array) -> Array:
    # Written out, so that NaN and the sign of a zero come through as they do on the CPU.
    return jnp.where((left < right) | (right != right), right, left)


@elementwise(aten.minimum, aten.clamp_max, promotion="compare", range=_extreme_of(min, "max"))
def minimum(left: Array, right: Array) -> Array:
    return jnp.where((left > right) | (right != right), right, left)


@elementwise(aten.fmax)
def maximum_of_numbers(left: Array, right: Array) -> Array:
    return jnp.fmax(left, right)


@elementwise(aten.fmin)
def minimum_of_numbers(left: Array, right: Array) -> Array:
    return jnp.fmin(left, right)


@elementwise(aten.clamp, aten.hardtanh, range=_clamped)
def clamp(array: Array, low: Array | None, high: Array | None) -> Array:
    raised = array if low is None else maximum(array, low)
    return raised if high is None else minimum(raised, high)


@elementwise(aten.heaviside)
def heaviside(array: Array, at_zero: Array) -> Array:
    return jnp.where(array == 0, at_zero, array > 0)


@lowering(aten.where.self, fuses=True, range=ranges.copies("self", "other"))
def where(condition: Array, chosen: Array, otherwise: Array, *, result: ArrayType) -> Array:
    return jnp.where(
        condition, dtypes.cast(chosen, result.dtype), dtypes.cast(otherwise, result.dtype)
    )


@lowering(aten.masked_fill, fuses=True, shapes=Shapes.COPIED, range=ranges.copies("self", "value"))
def masked_fill(array: Array, mask: Array, value: Array) -> Array:
    return jnp.where(mask, dtypes.cast(value, array.dtype), array)
