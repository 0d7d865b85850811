"""Interpolation. The taps follow from sizes alone, so NumPy finds them as the CPU would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from deferfuse.ops.dtypes import BYTE, FLOAT32, FLOAT64, INT32, cast, widen
from deferfuse.ops.nn.resampling import Taps, resample, resample_backward
from deferfuse.ops.nn.spatial import named
from deferfuse.ops.registry import Shapes, aten, lowering

# Up to this sum of output sizes, the CPU's 2-d forward kernel shares its backward's shortcuts.
_SMALL_OUTPUT = 128


@dataclass(frozen=True)
class _Axis:
    size: int
    count: int
    factor: float | None
    aligned: bool
    dtype: np.dtype
    # Whether the CPU's kernel finds positions with a fused multiply-add, which rounds once.
    fused: bool = True

    @property
    def step(self) -> Any:
        """The distance between outputs, in input elements."""
        number = self.dtype.type
        if self.aligned:
            return number(self.size - 1) / number(self.count - 1) if self.count > 1 else number(0)
        if self.factor is not None and self.factor > 0:
            return number(1 / self.factor)
        return number(self.size) / number(self.count)

    def scaled(self, shift: float, offset: float = 0) -> np.ndarray:
        """step * (output + shift) + offset, as a column."""
        outputs = np.arange(self.count, dtype=FLOAT64)[:, None]
        products = float(self.step) * (outputs + shift)
        return (products.astype(FLOAT64 if self.fused else self.dtype) + offset).astype(self.dtype)

    def split(self, lowest: float) -> tuple[np.ndarray, np.ndarray]:
        """The input element before each output, and the fraction of the way to the next."""
        centres = np.maximum(self.scaled(0) if self.aligned else self.scaled(0.5, -0.5), lowest)
        whole = np.minimum(np.floor(centres), self.size - 1)
        return whole.astype(INT32), np.clip(centres - whole, 0, 1)

    def clamped(self, positions: np.ndarray, weights: np.ndarray | None = None) -> Taps:
        positions = np.clip(positions, 0, self.size - 1).astype(INT32)
        return Taps.dense(positions, np.ones(positions.shape) if weights is None else weights)

    def identity(self) -> Taps:
        return self.clamped(np.arange(self.count)[:, None])


Method = Callable[[_Axis], Taps]


def _nearest(axis: _Axis) -> Taps:
    return axis.clamped(np.floor(axis.scaled(0)))


def _nearest_with_shortcuts(axis: _Axis) -> Taps:
    """An unchanged or doubled size disregards the scale factor."""
    if axis.count in (axis.size, 2 * axis.size):
        return axis.clamped(np.arange(axis.count)[:, None] * axis.size // axis.count)
    return _nearest(axis)


def _nearest_exact(axis: _Axis) -> Taps:
    return axis.clamped(np.floor(axis.scaled(0.5)))


def _linear(axis: _Axis) -> Taps:
    if axis.count == axis.size:
        return axis.identity()
    whole, fraction = axis.split(lowest=0)
    return axis.clamped(whole + np.arange(2), np.hstack([1 - fraction, fraction]))


def cubic_weights(fraction: Any) -> list[Any]:
    """The weights of the four elements around a point `fraction` past the second."""
    near, far = partial(_cubic_near, slope=-0.75), partial(_cubic_far, slope=-0.75)
    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def _cubic_near(distance: Any, slope: float) -> Any:
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _cubic_far(distance: Any, slope: float) -> Any:
    return ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope


def _cubic(axis: _Axis) -> Taps:
    whole, fraction = axis.split(lowest=-np.inf)
    return axis.clamped(whole + np.arange(-1, 3), np.hstack(cubic_weights(fraction)))


def _antialiased(radius: int, kernel: Callable[[np.ndarray], np.ndarray], axis: _Axis) -> Taps:
    """A kernel of the distance, stretched when shrinking so that every input counts."""
    if axis.count == axis.size:
        return axis.identity()
    stretch = max(axis.step, axis.dtype.type(1))
    centres, support = axis.scaled(0.5), radius * stretch
    starts = np.maximum((centres - support + 0.5).astype(INT32), 0)
    ends = np.minimum((centres + support + 0.5).astype(INT32), axis.size)
    positions = starts + np.arange(max((ends - starts).max(), 1))
    distances = np.abs((positions.astype(axis.dtype) - centres + 0.5) / stretch)
    weights = np.where((positions < ends) & (distances < radius), kernel(distances), 0)
    totals = weights.sum(1, keepdims=True)
    weights = weights / np.where(totals == 0, 1, totals)
    return Taps(np.minimum(positions, axis.size - 1), weights, positions < ends)


def _smooth_cubic(distance: np.ndarray) -> np.ndarray:
    return np.where(distance < 1, _cubic_near(distance, -0.5), _cubic_far(distance, -0.5))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.asarray(np.sinc(distance) * np.sinc(distance / 3))


def _resample_bytes(image: Array, taps: Taps, axis: int) -> Array:
    """One pass in the CPU's fixed point, whose weights are as fine as 16 bits allow."""
    same = taps.positions[:, :, None] == taps.positions[:, None, :]
    # Taps that were clamped onto one element are merged before they are rounded.
    merged = (same * taps.weights[:, None, :]).sum(2) * ~np.tril(same, -1).any(2)
    bits = next((each for each in range(22) if 0.5 + merged.max() * 2 ** (each + 1) >= 2**15), 22)
    weights = np.trunc(merged * 2**bits + np.copysign(0.5, merged))
    total = Taps(taps.positions, weights, taps.used).apply(image, axis)
    return jnp.clip((total + 2 ** (bits - 1)) >> bits, 0, 255)


def _axes(
    sizes: Sequence[int], counts: Sequence[int], options: Sequence[Any], dtype: np.dtype
) -> list[_Axis]:
    """`options` are the scale factors, after `align_corners` if the op has it."""
    rank = len(counts)
    aligned = len(options) > rank and options[0]
    triples = zip(sizes[-rank:], counts, options[-rank:], strict=True)
    return [_Axis(*each, aligned, dtype) for each in triples]


def _pick(method: Method, source: Array, counts: list[int], *factors: Any) -> Array:
    if method is _nearest and len(counts) == 2 and sum(counts) <= _SMALL_OUTPUT:
        method = _nearest_with_shortcuts
    axes = _axes(source.shape, counts, factors, FLOAT32)
    return resample(source, [method(axis) for axis in axes])


def _pick_backward(
    method: Method, gradient: Array, counts: list[int], sizes: list[int], *factors: Any
) -> Array:
    method = _nearest_with_shortcuts if method is _nearest else method
    taps = [method(axis) for axis in _axes(sizes, counts, factors, FLOAT32)]
    return resample_backward(widen(gradient), taps, sizes)


def _blend(method: Method, source: Array, counts: list[int], *options: Any) -> Array:
    if source.dtype != BYTE:
        source = widen(source)
        axes = _axes(source.shape, counts, options, source.dtype)
        return resample(source, [method(axis) for axis in axes])
    image = cast(source, INT32)
    for offset, axis in enumerate(reversed(_axes(source.shape, counts, options, FLOAT64)), 1):
        if axis.count != axis.size:
            image = _resample_bytes(image, method(axis), image.ndim - offset)
    return image


def _blend_backward(
    method: Method, gradient: Array, counts: list[int], sizes: list[int], *options: Any
) -> Array:
    gradient = widen(gradient)
    axes = _axes(sizes, counts, options, gradient.dtype)
    taps = [method(replace(axis, fused=method is not _cubic)) for axis in axes]
    return resample_backward(gradient, taps, sizes)


_PICKING: dict[str, Method] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
}
_BLENDING: dict[str, Method] = {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda distance: 1 - distance),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, _smooth_cubic),
    "_upsample_lanczos2d_aa": partial(_antialiased, 3, _lanczos),
}


def _register(methods: dict[str, Method], function: Callable[..., Array], suffix: str = "") -> None:
    shapes = Shapes.CHEAP | Shapes.UNCHECKED if suffix else Shapes.CHEAP
    for name, method in methods.items():
        if hasattr(aten, name):
            register = lowering(getattr(aten, name + suffix).default, shapes=shapes, pads=True)
            register(named(name + suffix, function, method))


_register(_PICKING, _pick)
_register(_PICKING, _pick_backward, "_backward")
_register(_BLENDING, _blend)
_register(_BLENDING, _blend_backward, "_backward")
