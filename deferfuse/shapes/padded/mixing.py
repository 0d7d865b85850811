"""Rules for the primitives that mix elements, where padding must be kept out."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.numerics.sizes import is_symbolic, varies
from deferfuse.ops import dtypes
from deferfuse.ops.indexing.scatters import identity_of
from deferfuse.ops.reductions.sorting import least_key
from deferfuse.shapes.padded.arrays import Padded, Unsupported, along, resized
from deferfuse.shapes.padded.primitives import Call, rule

_REDUCTIONS = {
    **dict.fromkeys(("reduce_sum", "reduce_or", "reduce_xor", "cumsum"), "sum"),
    **dict.fromkeys(("reduce_prod", "cumprod"), "prod"),
    **dict.fromkeys(("reduce_max", "argmax", "cummax"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and", "argmin", "cummin"), "min"),
}
_GROUP_COUNTS = "feature_group_count", "batch_group_count"
_Mode = lax.GatherScatterMode


def _neutral(call: Call, value: Padded, axes: Sequence[int]) -> Array:
    reduction, dtype = _REDUCTIONS[call.equation.primitive.name], value.array.dtype
    if call.equation.primitive.name == "reduce_and" and dtype != dtypes.BOOL:
        raise Unsupported("it reduces bits")
    return call.extents.filled(value, axes, identity_of(reduction, dtype))


def _without(value: Padded, axes: Sequence[int]) -> list[Any]:
    return [factors for axis, factors in enumerate(value.axes) if axis not in axes]


@rule(*(name for name in _REDUCTIONS if not name.startswith("cum")))
def _reduce(call: Call, value: Padded) -> Padded:
    axes = call["axes"]
    if call.equation.primitive.name.startswith("arg"):
        value = call.extents.compacted(value, axes)  # and a tie goes to the first, a true element
    return Padded(call.bind(_neutral(call, value, axes)), tuple(_without(value, axes)))


@rule(*(name for name in _REDUCTIONS if name.startswith("cum")))
def _accumulate(call: Call, value: Padded) -> Padded:
    # Even going forward: a TPU may sum by multiplying with a triangle of ones and zeros.
    return Padded(call.bind(_neutral(call, value, [call["axis"]])), value.axes)


@rule("dot_general")
def _product(call: Call, *operands: Padded) -> Padded:
    values, (summed, batch) = list(operands), call["dimension_numbers"]
    for left, right in (*zip(*summed, strict=True), *zip(*batch, strict=True)):
        call.aligned(values, (0, left), (1, right))
    # Both sides, since zero times NaN is NaN.
    arrays = [call.extents.filled(values[side], summed[side], 0) for side in (0, 1)]
    axes = [values[0].axes[axis] for axis in batch[0]]
    for side in (0, 1):
        axes += _without(values[side], (*summed[side], *batch[side]))
    return Padded(call.bind(*arrays), tuple(axes))


@rule("ragged_dot_general")
def _ragged_product(call: Call, left: Padded, right: Padded, sizes: Padded) -> Padded:
    if varies(sizes.shape):
        raise Unsupported("the number of its groups varies")
    summed, _ = call["ragged_dot_dimension_numbers"].dot_dimension_numbers
    values = (call.extents.compacted(each) for each in (left, right))
    arrays = [call.extents.filled(each, axes, 0) for each, axes in zip(values, summed, strict=True)]
    return Padded.compact(call.bind(*arrays, call.extents.full(sizes).array), call.shape)


@rule("fft")
def _fourier(call: Call, value: Padded) -> Padded:
    if varies(lengths := call["fft_lengths"]):
        raise Unsupported("the length of its transform varies")
    batch = len(value.axes) - len(lengths)
    array = call.extents.compacted(value, range(batch, len(value.axes))).array
    return Padded(
        call.bind(array), (*value.axes[:batch], *((each,) for each in call.shape[batch:]))
    )


@rule("sort")
def _sort(call: Call, *operands: Padded) -> list[Padded]:
    values, axis = list(operands), call["dimension"]
    for each in range(len(call.shape)):
        call.aligned(values, *((which, each) for which in range(len(values))))
    values = [call.extents.compacted(each, [axis]) for each in values]
    arrays = [each.array for each in values]
    if not is_symbolic(call.shape[axis]):
        results = call.bind(*arrays)
    elif len(arrays) == 1 and not dtypes.is_inexact(arrays[0].dtype):
        results = call.bind(
            call.extents.filled(values[0], [axis], identity_of("min", arrays[0].dtype))
        )
    else:
        is_padding = along(~call.extents.is_true(values[0].axes[axis]), axis, len(call.shape))
        first_key = jnp.broadcast_to(is_padding, arrays[0].shape)
        results = call.bind(first_key, *arrays, num_keys=call["num_keys"] + 1)[1:]
    return [Padded(each, values[0].axes) for each in results]


@rule("top_k")
def _largest(call: Call, value: Padded) -> list[Padded]:
    axis, dtype = call.equation.params.get("axis", -1) % len(value.axes), value.array.dtype
    value, count = call.extents.compacted(value, [axis]), call.extents.padded(call["k"])
    array = call.extents.filled(value, [axis], least_key(dtype))
    results = call.bind(array, k=min(count, array.shape[axis]))
    return [value.with_axis(resized(each, axis, count), axis, (call["k"],)) for each in results]


def _checked(call: Call, array: Padded, indices: Array, indexed: Sequence[int]) -> Array:
    """Indices that the primitive's mode treats as it would if the array had its true size."""
    sizes = [array.shape[axis] for axis in indexed]
    if call["mode"] is _Mode.PROMISE_IN_BOUNDS or not varies(sizes):
        return indices
    limits = jnp.stack([jnp.asarray(call.extents.true(size), indices.dtype) for size in sizes])
    if call["mode"] is _Mode.CLIP:
        return jnp.minimum(indices, limits - 1)
    return jnp.where(indices < limits, indices, np.iinfo(indices.dtype).max)


def _one_slice(call: Call, value: Padded, starts: Array) -> Padded:
    """What JAX makes of `x[1:]`, where the size is symbolic."""
    given = dict(zip(call["dimension_numbers"].start_index_map, starts, strict=True))
    for axis, count in enumerate(call["slice_sizes"]):
        start = given.get(axis, 0) if count != value.shape[axis] else 0
        value = call.extents.window(value, axis, start, count, 1)
    return call.extents.reshape(value, call.shape)


@rule("gather")
def _gather(call: Call, *operands: Padded) -> Padded:
    values, numbers, sizes = list(operands), call["dimension_numbers"], list(call["slice_sizes"])
    if len(values[1].axes) == 1 and call["mode"] is _Mode.PROMISE_IN_BOUNDS:
        return _one_slice(call, values[0], call.extents.full(values[1]).array)
    for own, other in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        call.aligned(values, (0, own), (1, other))
    single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if any(
        sizes[axis] != 1 and is_symbolic(values[0].shape[axis]) for axis in numbers.start_index_map
    ):
        raise Unsupported("it gathers slices along an axis that varies")
    cut = [axis for axis, size in enumerate(sizes) if size != values[0].shape[axis]]
    array = call.extents.compacted(
        values[0], [each for each in cut if each not in numbers.operand_batching_dims]
    )
    if varies([sizes[axis] for axis in cut]):
        raise Unsupported("it gathers slices that vary")
    windows = [(size,) if axis in cut else array.axes[axis] for axis, size in enumerate(sizes)]
    indices = _checked(call, array, call.extents.full(values[1]).array, numbers.start_index_map)
    result = call.bind(
        array.array,
        indices,
        slice_sizes=tuple(map(call.extents.room, windows)),
        unique_indices=False,
        indices_are_sorted=False,
    )
    kept = iter(each for axis, each in enumerate(windows) if axis not in single)
    batch = iter(values[1].axes[:-1])
    axes = [next(kept if axis in numbers.offset_dims else batch) for axis in range(result.ndim)]
    return Padded(result, tuple(axes))


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(call: Call, *operands: Padded) -> Padded:
    (array, indices, updates), numbers, extents = operands, call["dimension_numbers"], call.extents
    array = extents.compacted(array, numbers.scatter_dims_to_operand_dims)
    for own, other in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        indices = extents.laid_out(indices, other, array.axes[own])
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows, batch = iter(_without(array, single)), iter(indices.axes)
    for axis, size in enumerate(updates.shape):
        factors = next(windows if axis in numbers.update_window_dims else batch)
        if Padded(array.array, (factors,)).shape == (size,):
            updates = extents.laid_out(updates, axis, factors)
        elif varies([size, *factors]):
            raise Unsupported("it scatters slices that vary")
    if call["mode"] is _Mode.CLIP:
        raise Unsupported("it clips its indices")
    places = _checked(
        call, array, extents.full(indices).array, numbers.scatter_dims_to_operand_dims
    )
    # An update in the padding goes out of range, and so is dropped.
    nowhere = np.iinfo(places.dtype).max
    places = extents.filled(Padded(places, indices.axes), range(places.ndim - 1), nowhere)
    result = call.bind(
        array.array,
        places,
        extents.full(updates).array,
        mode=_Mode.FILL_OR_DROP,
        unique_indices=False,
        indices_are_sorted=False,
    )
    return Padded(result, array.axes)


def _fitted(call: Call, array: Array) -> Padded:
    """A windowed op's result."""
    for axis, size in enumerate(call.shape):
        array = resized(array, axis, call.extents.padded(size))
    return Padded.compact(array, call.shape)


def _spanned(count: int, step: int) -> int:
    return (count - 1) * step + 1


@rule("conv_general_dilated")
def _convolution(call: Call, *operands: Padded) -> Padded:
    (image_axes, kernel_axes, result_axes), extents = call["dimension_numbers"], call.extents
    groups = [call[name] for name in _GROUP_COUNTS]
    if varies([low for low, _ in call["padding"]]):
        raise Unsupported("its padding varies")
    images, kernels = map(extents.compacted, operands)
    grouped = images.shape[image_axes[groups[0] != 1]], kernels.shape[kernel_axes[0]]
    if (count := math.prod(groups)) != 1 and varies([each // count for each in grouped]):
        raise Unsupported("its groups vary in size")
    # Under `vmap` the groups are the batch. XLA may keep them apart by multiplying with zeros.
    first = int(not is_symbolic(count))
    image = extents.filled(images, image_axes[first:], 0)
    kernel = extents.filled(kernels, kernel_axes[first:], 0)
    counts = {name: extents.padded(call[name]) for name in _GROUP_COUNTS}
    padding = []
    for at, (low, _) in enumerate(call["padding"]):
        reach = _spanned(kernel.shape[kernel_axes[at + 2]], call["rhs_dilation"][at])
        last = (extents.padded(call.shape[result_axes[at + 2]]) - 1) * call["window_strides"][at]
        length = _spanned(image.shape[image_axes[at + 2]], call["lhs_dilation"][at])
        padding.append((low, last + reach - length - low))
    return _fitted(call, call.bind(image, kernel, padding=tuple(padding), **counts))


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(call: Call, value: Padded) -> Padded:
    fixed = call["window_dimensions"], call["window_strides"], call["base_dilation"]
    if varies([*(each for sizes in fixed for each in sizes), *(low for low, _ in call["padding"])]):
        raise Unsupported("its window varies")
    everything = range(len(value.axes))
    value, reduction = call.extents.compacted(value, everything), call.equation.primitive.name[-3:]
    array = call.extents.filled(value, everything, identity_of(reduction, value.array.dtype))
    padding = []
    for axis, (window, stride, spacing) in enumerate(zip(*fixed, strict=True)):
        reach, low = _spanned(window, call["window_dilation"][axis]), call["padding"][axis][0]
        needed = (call.extents.padded(call.shape[axis]) - 1) * stride + reach
        padding.append((low, max(needed - _spanned(array.shape[axis], spacing) - low, 0)))
    return _fitted(call, call.bind(array, padding=tuple(padding)))
