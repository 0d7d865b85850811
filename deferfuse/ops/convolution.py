"""Convolutions and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.dtypes import cast, computation_dtype, widen
from deferfuse.ops.registry import aten, lowering
from deferfuse.ops.resampling import Taps, resample, resample_backward
from deferfuse.ops.spatial import Sizes, per_axis


@dataclass(frozen=True)
class _Convolution:
    """A plain convolution's three bilinear maps. A transposed one has the same, in other roles."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    precision: str

    def _reach(self, kernel: Sizes) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(kernel, self.dilation, strict=True)]

    def _run(self, left: Array, right: Array, **options: object) -> Array:
        return lax.conv_general_dilated(
            left,
            right,
            precision=self.precision,
            preferred_element_type=computation_dtype(left.dtype),
            **options,  # type: ignore[arg-type]
        )

    def outputs(self, image: Array, weight: Array, sizes: Sizes) -> Array:
        reach = self._reach(weight.shape[2:])
        return self._run(
            image,
            weight,
            window_strides=self.stride,
            padding=self._exact_padding(image.shape[2:], reach, sizes),
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
        )

    def _exact_padding(
        self, image: Sizes, reach: Sequence[int], outputs: Sizes
    ) -> list[tuple[int, int]]:
        """The padding after which the last window ends at the edge. It may be negative."""
        return [
            (before, (count - 1) * stride + span - size - before)
            for size, span, count, stride, before in zip(
                image, reach, outputs, self.stride, self.padding, strict=True
            )
        ]

    def images(self, output: Array, weight: Array, sizes: Sizes) -> Array:
        reach = self._reach(weight.shape[2:])
        padding = self._exact_padding(sizes, reach, output.shape[2:])
        grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
        swapped = lax.collapse(jnp.swapaxes(grouped, 1, 2), 0, 2)
        return self._run(
            output,
            lax.rev(swapped, range(2, weight.ndim)),
            window_strides=(1,) * len(sizes),
            padding=[
                (span - 1 - before, span - 1 - after)
                for span, (before, after) in zip(reach, padding, strict=True)
            ],
            lhs_dilation=self.stride,
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
        )

    def weights(self, image: Array, output: Array, kernel: Sizes) -> Array:
        swapped = (1, 0, *range(2, image.ndim))
        return self._run(
            image,
            output,
            window_strides=self.dilation,
            padding=self._exact_padding(image.shape[2:], self._reach(kernel), output.shape[2:]),
            rhs_dilation=self.stride,
            dimension_numbers=lax.ConvDimensionNumbers(swapped, swapped, swapped),
            batch_group_count=self.groups,
        )


def _describe(
    weight: Array, sizes: tuple[list[int], list[int], list[int]], groups: int, precision: str
) -> _Convolution:
    stride, padding, dilation = (per_axis(each, weight.ndim - 2) for each in sizes)
    return _Convolution(stride, padding, dilation, groups, precision)


@lowering(aten.convolution, aten._convolution.default)
def convolution(
    source: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *cudnn_flags: bool,
    result: ArrayType,
    precision: str,
) -> Array:
    maps = _describe(weight, (stride, padding, dilation), groups, precision)
    if source.size and weight.size:
        output = (maps.images if transposed else maps.outputs)(source, weight, result.shape[2:])
    else:
        output = jnp.zeros(result.shape, result.dtype)
    if bias is None:
        return output
    return output + cast(bias, output.dtype).reshape(-1, *[1] * (output.ndim - 2))


@lowering(aten.convolution_backward)
def convolution_backward(
    gradient: Array,
    source: Array,
    weight: Array,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
    *,
    precision: str,
) -> tuple[Array | None, Array | None, Array]:
    of_bias = jnp.sum(widen(gradient), (0, *range(2, gradient.ndim)))
    if not (source.size and gradient.size):
        return jnp.zeros_like(source), jnp.zeros_like(weight), of_bias
    maps = _describe(weight, (stride, padding, dilation), groups, precision)
    to_source = maps.outputs if transposed else maps.images
    image, output = (gradient, source) if transposed else (source, gradient)
    return (
        to_source(gradient, weight, source.shape[2:]) if wanted[0] else None,
        maps.weights(image, output, weight.shape[2:]) if wanted[1] else None,
        of_bias,
    )


@lowering(aten.conv_tbc)
def conv_tbc(
    source: Array, weight: Array, bias: Array, padding: int, *, result: ArrayType, precision: str
) -> Array:
    """A convolution of (time, batch, channel) data with a (time, in, out) weight."""
    maps = _Convolution((1,), (padding,), (1,), 1, precision)
    output = maps.outputs(source.transpose(1, 2, 0), weight.transpose(2, 1, 0), result.shape[:1])
    return output.transpose(2, 0, 1) + widen(bias)


def _patch_taps(sizes: Sequence[int], *window: list[int]) -> list[Taps]:
    """For each axis, the input position of every pair of a kernel element and a window."""
    taps = []
    for size, kernel, dilation, padding, stride in zip(sizes, *window, strict=True):
        starts = np.arange(-padding, size + padding - dilation * (kernel - 1), stride)
        positions = (np.arange(kernel)[:, None] * dilation + starts).reshape(-1, 1)
        inside = (positions >= 0) & (positions < size)
        taps.append(Taps(np.clip(positions, 0, size - 1), np.ones(positions.shape), inside))
    return taps


@lowering(aten.im2col)
def im2col(source: Array, kernel: list[int], *window: list[int]) -> Array:
    patches = resample(source, _patch_taps(source.shape[-2:], kernel, *window))
    rows, columns = np.floor_divide(patches.shape[-2:], kernel)
    return patches.reshape(-1, kernel[0], rows, kernel[1], columns).swapaxes(2, 3)


@lowering(aten.col2im)
def col2im(patches: Array, sizes: list[int], kernel: list[int], *window: list[int]) -> Array:
    taps = _patch_taps(sizes, kernel, *window)
    height, width = (len(each.positions) for each in taps)
    patches = widen(patches).reshape(-1, *kernel, height // kernel[0], width // kernel[1])
    return resample_backward(patches.swapaxes(2, 3).reshape(-1, height, width), taps, sizes)
