"""XLA's convolution as one of the library's three maps between image, weight and output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.cpu.library import Call, Layout, parts_for

_GRAIN = 2**21  # multiplications
# A group of fewer channels takes as long as one of this many.
_FEWEST_CHANNELS = 8
_IMAGE, _OUTPUT, _WEIGHT = range(3)
# The order in which each kernel takes its two operands and its result.
_ROLES = {
    "outputs": (_IMAGE, _WEIGHT, _OUTPUT),
    "images": (_OUTPUT, _WEIGHT, _IMAGE),
    "weights": (_IMAGE, _OUTPUT, _WEIGHT),
}

Sizes = tuple[int, ...]
Margins = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Windows:
    """Arrays are (batch, channel, *space), and a weight is (out, in, *space)."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes

    def fit(self, image: Sizes, weight: Sizes, output: Sizes) -> bool:
        """Whether the library, which pads both ends alike, would make such an output."""
        reach = np.multiply(np.subtract(weight[2:], 1), self.dilation) + 1
        counts = (np.add(image[2:], np.multiply(2, self.padding)) - reach) // self.stride + 1
        return min(self.padding) >= 0 and tuple(counts) == output[2:]

    def apply(self, kernel: str, first: Array, second: Array, result: Sizes) -> Array:
        if len(result) == 3:
            wider = _Windows((1, *self.stride), (0, *self.padding), (1, *self.dilation))
            shape = (*result[:2], 1, result[2])
            return wider.apply(kernel, first[:, :, None], second[:, :, None], shape)[:, :, 0]
        roles, shapes = _ROLES[kernel], (first.shape, second.shape, result)
        image, output, weight = (shapes[roles.index(role)] for role in range(3))
        groups = image[1] // weight[1]
        work = math.prod(output) * math.prod(weight[2:]) * max(weight[1], _FEWEST_CHANNELS)
        parts = parts_for(work, _GRAIN)
        by_batch = min(parts, image[0])
        # The axis of each that a part of the channels divides.
        channels: tuple[int | None, ...] = (1, None, 1) if kernel == "images" else (None, 1, 0)
        count = image[1] if kernel == "images" else output[1]
        if groups > 1:
            channels, count = (1, 1, 0), groups
        grid = by_batch, math.gcd(parts // by_batch, count)
        # Each part of the batch gives a weight's gradient of its own.
        batches = 0, 0, 0 if kernel == "weights" else None
        copies = by_batch if kernel == "weights" else 1

        # The library would otherwise copy each array to a layout of its own, and back.
        order = (0, *range(2, len(result)), 1)
        layouts = [Layout(order, (batches[role], channels[role])) for role in roles]
        call = Call(kernel, (*self.stride, *self.padding, *self.dilation), grid, layouts)
        kind = jax.ShapeDtypeStruct((copies * result[0], *result[2:], result[1]), first.dtype)
        (made,) = call.trace([each.transpose(order) for each in (first, second)], kind)
        return jnp.moveaxis(sum(jnp.split(made, copies)[1:], made[: result[0]]), -1, 1)


def _padded(array: Array, margins: Margins, spacing: Sizes) -> Array:
    widths = [(*margin, step - 1) for margin, step in zip(margins, spacing, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0)] * 2 + widths)


def _transposed(
    output: Array, kernel: Array, result: Sizes, windows: _Windows, spacing: Sizes, groups: int
) -> Array | None:
    """A convolution of a spread-out array is the gradient of a strided one."""
    reach = np.multiply(np.subtract(kernel.shape[2:], 1), windows.dilation)
    strided = _Windows(spacing, tuple((reach - windows.padding).tolist()), windows.dilation)
    if max(windows.stride) > 1 or not strided.fit(result, kernel.shape, output.shape):
        return None
    grouped = lax.rev(kernel, range(2, kernel.ndim)).reshape(groups, -1, *kernel.shape[1:])
    return strided.apply("images", output, lax.collapse(grouped.swapaxes(1, 2), 0, 2), result)


def suits_library(left: Any, right: Any, result: Any, **parameters: Any) -> bool:
    is_weights = parameters["dimension_numbers"].lhs_spec[0] == 1
    return (
        left.dtype == right.dtype
        and left.dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
        and 3 <= left.ndim <= 5
        and 0 not in (left.size, right.size, result.size)
        and parameters["feature_group_count" if is_weights else "batch_group_count"] == 1
    )


def convolve(
    left: Array,
    right: Array,
    *,
    result: Any,
    window_strides: Sizes,
    padding: Margins,
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    **_: Any,
) -> Array:
    """With the batch second, as in the gradient of a weight, the sum is taken to be over it."""
    wide = jnp.promote_types(left.dtype, np.float32)
    is_weights, orders = dimension_numbers.lhs_spec[0] == 1, list(dimension_numbers)
    windows = _Windows(window_strides, tuple(before for before, _ in padding), rhs_dilation)
    if is_weights:
        orders = [(each[1], each[0], *each[2:]) for each in orders]
        windows = replace(windows, stride=rhs_dilation, dilation=window_strides)
    left, right = left.transpose(orders[0]).astype(wide), right.transpose(orders[1]).astype(wide)
    shape, made = tuple(result.shape[axis] for axis in orders[2]), None
    is_spread = max(lhs_dilation) > 1
    if is_spread and not is_weights:
        made = _transposed(left, right, shape, windows, lhs_dilation, feature_group_count)
    if made is None:
        weight, output = (shape, right.shape) if is_weights else (right.shape, shape)
        if is_spread or not windows.fit(left.shape, weight, output):
            left = _padded(left, padding, lhs_dilation)
            windows = replace(windows, padding=(0,) * len(padding))
        if is_weights:
            # The image may reach further than the last tap does, but by less than a tap's step.
            reach = np.multiply(np.subtract(weight[2:], 1), windows.dilation) + 1
            used = np.multiply(np.subtract(output[2:], 1), windows.stride) + reach
            if not windows.fit(left.shape, weight, output):
                left = lax.slice(left, [0] * left.ndim, (*left.shape[:2], *used.tolist()))
        made = windows.apply("weights" if is_weights else "outputs", left, right, shape)
    return made.transpose(np.argsort(orders[2]).tolist()).astype(result.dtype)
