"""Quantization in ordinary tensors: simulated rounding, and products of narrow weights."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from deferfuse.ops import dtypes
from deferfuse.ops.dtypes import FLOAT32
from deferfuse.ops.registry import Arguments, Require, aten, lowering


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


@lowering(aten.fake_quantize_per_channel_affine_cachemask, accepts=_has_integer_zero_point)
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


def _product(left: Array, right: Array, precision: Any) -> Array:
    return jnp.matmul(dtypes.cast(left, FLOAT32), dtypes.cast(right, FLOAT32), precision=precision)


@lowering(aten._weight_int8pack_mm)
def int8_weight_product(array: Array, weight: Array, scales: Array, *, precision: Any) -> Array:
    return _product(array, weight.T, precision) * dtypes.widen(scales)


def _has_one_scale_each(arguments: Arguments) -> bool:
    scales = arguments["scale_a"], arguments["scale_b"]
    return arguments["scale_result"] is None and all(each.numel() == 1 for each in scales)


@lowering(aten._scaled_mm, accepts=_has_one_scale_each)
def float8_product(
    left: Array,
    right: Array,
    left_scale: Array,
    right_scale: Array,
    bias: Array | None,
    *options: Any,
    precision: Any,
) -> Array:
    product = _product(left, right, precision) * (left_scale * right_scale).reshape(())
    return product if bias is None else product + dtypes.widen(bias)
