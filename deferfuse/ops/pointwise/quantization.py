"""Simulated quantization, in ordinary tensors."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from deferfuse.ops import dtypes
from deferfuse.ops.dtypes import FLOAT32, FLOAT64
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering, rewrite

# The observer's scale is never under the first. It is the second for a range of nothing.
_SMALLEST_SCALE, _NOMINAL_SCALE = 6.1e-5, 0.1


def _rounded(
    array: Array, scale: Array, zero_point: Array, least: int, greatest: int
) -> tuple[Array, Array]:
    """The nearest values on the grid, and which elements were inside it."""
    array, scale = dtypes.widen(array), dtypes.cast(scale, FLOAT32)
    zero_point = dtypes.cast(zero_point, FLOAT32)
    level = zero_point + jnp.rint(array * (1 / scale))
    clamped = jnp.where(level > least, jnp.where(level < greatest, level, greatest), least)
    return (clamped - zero_point) * scale, (least <= level) & (level <= greatest)


@lowering(aten.fake_quantize_per_tensor_affine_cachemask, runtime={"scale"}, fuses=True)
def fake_quantize(
    array: Array, scale: Array, zero_point: int, least: int, greatest: int
) -> tuple[Array, Array]:
    return _rounded(array, scale, jnp.asarray(zero_point, FLOAT32), least, greatest)


def _has_integer_zero_point(arguments: Arguments) -> bool:
    return bool(arguments["zero_point"].dtype == torch.int32)


@lowering(
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, accepts=_has_integer_zero_point
)
def fake_quantize_if_enabled(
    array: Array, scale: Array, zero_point: Array, enabled: Array, least: int, greatest: int
) -> tuple[Array, Array]:
    values, inside = _rounded(array, scale.reshape(()), zero_point.reshape(()), least, greatest)
    enabled = enabled.reshape(()) != 0
    return jnp.where(enabled, values, dtypes.widen(array)), inside | ~enabled


@lowering(
    aten.fake_quantize_per_channel_affine_cachemask,
    accepts=_has_integer_zero_point,
    checks=lambda call: call["zero_point"].lies_in(call["quant_min"], call["quant_max"]),
)
def fake_quantize_channels(
    array: Array,
    scale: Array,
    zero_point: Array,
    axis: int,
    least: int,
    greatest: int,
    *,
    require: Require,
) -> tuple[Array, Array]:
    in_range = (least <= zero_point) & (zero_point <= greatest)
    require(in_range, RuntimeError, f"got a zero point outside [{least}, {greatest}]")
    shape = [-1 if each == axis else 1 for each in range(array.ndim)]
    return _rounded(array, scale.reshape(shape), zero_point.reshape(shape), least, greatest)


def _grid_for(
    low: Array, high: Array, least: int, greatest: int, symmetric: bool
) -> tuple[Array, Array]:
    """The scale and the zero point of a grid that holds this range, and zero."""
    levels, is_centred = greatest - least, symmetric & (low < 0) & (high > 0)
    below, above = -(levels // 2 + 1), levels // 2
    step = jnp.maximum(low / below, high / above)
    low, high = (
        dtypes.cast(jnp.where(is_centred, step * count, end), FLOAT64)
        for count, end in ((below, jnp.minimum(low, 0)), (above, jnp.maximum(high, 0)))
    )
    scale = dtypes.cast((high - low) / levels, FLOAT32)
    scale = jnp.where(jnp.isinf(1 / scale), _NOMINAL_SCALE, scale)
    # A range that is too narrow is stretched, which leaves zero at the same place in it.
    by_low = abs(least) - low / scale < abs(greatest) + high / scale
    zero_point = jnp.where(by_low, least - low / scale, greatest - high / scale)
    zero_point = jnp.where(is_centred, (least + greatest) / 2, zero_point)
    return jnp.maximum(scale, _SMALLEST_SCALE), jnp.clip(jnp.rint(zero_point), least, greatest)


@lowering(
    aten._fused_moving_avg_obs_fq_helper,
    runtime={"averaging_const"},
    accepts=lambda call: call["running_min"].numel() > 0,
    shapes=Shapes.META,
    pads=True,
)
def observe_and_fake_quantize(
    array: Array,
    observes: Array,
    quantizes: Array,
    low: Array,
    high: Array,
    scale: Array,
    zero_point: Array,
    rate: Array,
    least: int,
    greatest: int,
    axis: int,
    by_channel: bool,
    symmetric: bool,
) -> tuple[Array, ...]:
    others = [each for each in range(array.ndim) if not by_channel or each != axis % array.ndim]
    observes, quantizes = (each.reshape(()) != 0 for each in (observes, quantizes))

    def moved(average: Array, seen: Array) -> Array:
        seen = dtypes.cast(seen, average.dtype).reshape(average.shape)
        new = jnp.where(jnp.isinf(average), seen, average + rate * (seen - average))
        return jnp.where(observes, new, average)

    low, high = moved(low, jnp.min(array, others)), moved(high, jnp.max(array, others))
    scale, zero_point = (
        jnp.where(quantizes, dtypes.cast(new, old.dtype).reshape(old.shape), old)
        for new, old in zip(
            _grid_for(low, high, least, greatest, symmetric), (scale, zero_point), strict=True
        )
    )
    shape = [1 if each in others else -1 for each in range(array.ndim)]
    values, inside = _rounded(
        array, scale.reshape(shape), zero_point.reshape(shape), least, greatest
    )
    values = jnp.where(quantizes, values, dtypes.widen(array))
    return values, inside | ~quantizes, low, high, scale, zero_point


@rewrite(aten._fused_moving_avg_obs_fq_helper)
def size_the_observer(array: torch.Tensor, *arguments: Any) -> Any:
    """An observer of channels learns their count from its first call."""
    low, high, scale, zero_point = arguments[2:6]
    axis, by_channel, *_ = *arguments[9:], False
    if not by_channel or low.numel() or not array.size(axis):
        return NotImplemented
    starts = (low, torch.inf), (high, -torch.inf), (scale, 1), (zero_point, 0)
    for state, start in starts:
        state.resize_(array.size(axis)).fill_(start)
    return aten._fused_moving_avg_obs_fq_helper(array, *arguments)
