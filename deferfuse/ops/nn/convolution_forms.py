"""A convolution's three bilinear maps, in XLA's general form and in forms for its CPU backend.

Arrays are (batch, channel, *space) and weights (out, in, *space). A transposed convolution has
the same three maps in other roles.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.ops.dtypes import computation_dtype
from deferfuse.ops.nn.spatial import Sizes
from deferfuse.ops.sizes import is_at_most

Margins = list[tuple[int, int]]

# Patches are worth making while they stay in the cache.
_MOST_UNFOLDED_TAPS, _MOST_UNFOLDED = 9, 2**21


@dataclass(frozen=True)
class Convolution:
    image: Sizes
    output: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    precision: str

    @property
    def _margins(self) -> Margins:
        """The padding after which the last window ends at the edge. It may be negative."""
        covered = np.add(_spans(self.output, self.stride), _spans(self.kernel, self.dilation)) - 1
        after = covered - self.image - self.padding
        return list(zip(self.padding, after.tolist(), strict=True))

    @property
    def _reverse_margins(self) -> Margins:
        """The padding of the spread-out output, under which a flipped kernel gives the image."""
        pairs = zip(_spans(self.kernel, self.dilation), self._margins, strict=True)
        return [(span - 1 - before, span - 1 - after) for span, (before, after) in pairs]

    def _options(self, operand: Array) -> dict[str, Any]:
        wide = computation_dtype(operand.dtype)
        return {"precision": self.precision, "preferred_element_type": wide}

    def _reversed(self, weight: Array) -> Array:
        grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
        return lax.rev(lax.collapse(grouped.swapaxes(1, 2), 0, 2), range(2, weight.ndim))

    def outputs(self, image: Array, weight: Array) -> Array:
        return _convolve(
            image,
            weight,
            self.stride,
            self._margins,
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            **self._options(image),
        )

    def images(self, output: Array, weight: Array) -> Array:
        return _convolve(
            output,
            self._reversed(weight),
            (1,) * len(self.kernel),
            self._reverse_margins,
            lhs_dilation=self.stride,
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            **self._options(output),
        )

    def weights(self, image: Array, output: Array) -> Array:
        swapped = (1, 0, *range(2, image.ndim))
        return _convolve(
            image,
            output,
            self.dilation,
            self._margins,
            rhs_dilation=self.stride,
            dimension_numbers=lax.ConvDimensionNumbers(swapped, swapped, swapped),
            batch_group_count=self.groups,
            **self._options(image),
        )

    def for_cpu(self, weight: Array, batch: int) -> "Convolution":
        taps, axes = (
            math.prod(self.kernel),
            zip(self.kernel, self.stride, self.dilation, strict=True),
        )
        if self.groups == 1 and all(
            size == 1 or (size, 1) == (step, gap) for size, step, gap in axes
        ):
            return _Patchwise(**vars(self))
        unfolded = batch * math.prod(self.output) * weight.shape[1] * taps
        if (
            self.groups == 1
            and taps <= _MOST_UNFOLDED_TAPS
            and (is_at_most(unfolded, _MOST_UNFOLDED) or is_at_most(unfolded, weight.size))
        ):
            return _Unfolded(**vars(self))
        return self


def _spans(counts: Sizes, steps: Sizes) -> list[int]:
    return [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]


def _padded(array: Array, margins: Margins, steps: Sizes | None = None) -> Array:
    gaps = [step - 1 for step in steps or [1] * len(margins)]
    spatial = [(*margin, gap) for margin, gap in zip(margins, gaps, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0)] * 2 + spatial)


def _convolve(
    image: Array, kernel: Array, stride: Sizes, margins: Margins, **options: Any
) -> Array:
    # JAX takes no margin that depends on a size that varies.
    if not all(isinstance(each, int) for margin in margins for each in margin):
        image = _padded(image, margins, options.pop("lhs_dilation", None))
        margins = [(0, 0)] * len(margins)
    return lax.conv_general_dilated(image, kernel, stride, margins, **options)


class _Unfolded(Convolution):
    """Small images as one product with their patches, which leaves the weight as it lies.

    XLA's convolution transposes the weight at each call, and is fifty times as slow once the
    kernel is larger than the image.
    """

    def _patches(self, image: Array) -> Array:
        """A row for each channel and tap, of the batch's windows."""
        padded = lax.optimization_barrier(_padded(image.swapaxes(0, 1), self._margins))
        spans = np.array([*padded.shape[:2], *_spans(self.output, self.stride)])
        starts = [
            [0, 0, *np.multiply(tap, self.dilation).tolist()] for tap in np.ndindex(self.kernel)
        ]
        taps = [lax.slice(padded, at, (at + spans).tolist(), (1, 1, *self.stride)) for at in starts]
        return jnp.stack(taps, 1).reshape(image.shape[1] * len(taps), -1)

    def outputs(self, image: Array, weight: Array) -> Array:
        rows = jnp.matmul(lax.collapse(weight, 1), self._patches(image), **self._options(image))
        return rows.reshape(weight.shape[0], image.shape[0], *self.output).swapaxes(0, 1)

    def images(self, output: Array, weight: Array) -> Array:
        if not jnp.issubdtype(output.dtype, jnp.inexact):
            return super().images(output, weight)  # integers cannot be differentiated
        rows = lax.collapse(output.swapaxes(0, 1), 1)
        patches = jnp.matmul(lax.collapse(weight, 1).T, rows, **self._options(output))
        image = jnp.zeros((output.shape[0], weight.shape[1], *self.image), patches.dtype)
        result: Array = jax.vjp(self._patches, image)[1](patches)[0]
        return result

    def weights(self, image: Array, output: Array) -> Array:
        rows = lax.collapse(output.swapaxes(0, 1), 1)
        products = jnp.matmul(rows, self._patches(image).T, **self._options(image))
        return products.reshape(rows.shape[0], -1, *self.kernel)


class _Patchwise(Convolution):
    """Windows that do not overlap, as in a 1x1 kernel or a patch embedding: one matrix product."""

    @property
    def _skips(self) -> Sizes:
        pairs = zip(self.kernel, self.stride, strict=True)
        return tuple(step if size == 1 else 1 for size, step in pairs)

    def _patches(self, image: Array) -> Array:
        """A row for each batch entry and window, of its channels and taps."""
        padded = _padded(image, self._margins)
        padded = lax.slice(padded, [0] * image.ndim, padded.shape, (1, 1, *self._skips))
        split = padded.reshape(*image.shape[:2], *np.ravel([self.output, self.kernel], "F"))
        order = (*range(0, split.ndim, 2), *range(1, split.ndim, 2))
        return split.transpose(order).reshape(image.shape[0] * math.prod(self.output), -1)

    def outputs(self, image: Array, weight: Array) -> Array:
        rows = jnp.matmul(self._patches(image), lax.collapse(weight, 1).T, **self._options(image))
        return jnp.moveaxis(rows.reshape(image.shape[0], *self.output, -1), -1, 1)

    def images(self, output: Array, weight: Array) -> Array:
        split = jnp.tensordot(output, weight, ((1,), (0,)), **self._options(output))
        order = np.arange(split.ndim).reshape(2, -1).ravel("F").tolist()
        sizes = np.multiply(self.output, self.kernel)
        padded = split.transpose(order).reshape(output.shape[0], -1, *sizes)
        return _padded(padded, [(-before, -after) for before, after in self._margins], self._skips)

    def weights(self, image: Array, output: Array) -> Array:
        rows = lax.collapse(output.swapaxes(0, 1), 1)
        products = jnp.matmul(rows, self._patches(image), **self._options(image))
        return products.reshape(rows.shape[0], -1, *self.kernel)
