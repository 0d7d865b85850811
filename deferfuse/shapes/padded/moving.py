"""Rules for the primitives that make or move elements without looking at them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
from jax import lax

from deferfuse.numerics.sizes import is_symbolic, varies
from deferfuse.ops import dtypes
from deferfuse.shapes.padded.arrays import Padded, along, broadcast, transposed
from deferfuse.shapes.padded.primitives import Call, rule
from deferfuse.shapes.symbols import Dimension


@rule("iota")
def _iota(call: Call) -> Padded:
    axis = call["dimension"]
    counts = lax.iota(call["dtype"], call.extents.padded(call.shape[axis]))
    is_count = len(call.shape) == 1 and not dtypes.is_inexact(counts.dtype)
    return Padded(
        along(counts, axis, len(call.shape)), tuple((size,) for size in call.shape), is_count
    )


@rule("broadcast_in_dim")
def _broadcast(call: Call, value: Padded) -> Padded:
    return broadcast(value, call.shape, call["broadcast_dimensions"])


@rule("transpose")
def _transpose(call: Call, value: Padded) -> Padded:
    return transposed(value, call["permutation"])


@rule("reshape", "squeeze")
def _reshape(call: Call, value: Padded) -> Padded:
    if call.equation.primitive.name == "reshape" and call["dimensions"] is not None:
        value = transposed(value, call["dimensions"])
    return call.extents.reshape(value, call.shape)


def _windows(call: Call, value: Padded, starts: Sequence[Any], steps: Sequence[int]) -> Padded:
    for axis, window in enumerate(zip(starts, call.shape, steps, strict=True)):
        value = call.extents.window(value, axis, *window)
    return value


@rule("slice")
def _slice(call: Call, value: Padded) -> Padded:
    return _windows(call, value, call["start_indices"], call["strides"] or [1] * len(call.shape))


def _clamped(
    call: Call, starts: Sequence[Padded], outer: Padded, inner: Sequence[Dimension]
) -> list[Any]:
    return [
        0 if size == count else jnp.clip(start.array, 0, call.extents.true(size - count))
        for start, size, count in zip(starts, outer.shape, inner, strict=True)
    ]


@rule("dynamic_slice")
def _dynamic_slice(call: Call, value: Padded, *starts: Padded) -> Padded:
    return _windows(call, value, _clamped(call, starts, value, call.shape), [1] * len(starts))


@rule("dynamic_update_slice")
def _update(call: Call, base: Padded, value: Padded, *starts: Padded) -> Padded:
    return call.extents.updated(
        base, value, _clamped(call, starts, base, value.shape), [1] * len(starts)
    )


@rule("split")
def _split(call: Call, value: Padded) -> list[Padded]:
    sizes = call["sizes"]
    return [
        call.extents.window(value, call["axis"], sum(sizes[:at]), size, 1)
        for at, size in enumerate(sizes)
    ]


def _joined(call: Call, operands: Sequence[Padded], axis: int) -> Padded:
    extents, values, size = call.extents, list(operands), call.shape[axis]
    for other in set(range(len(call.shape))) - {axis}:
        call.aligned(values, *((which, other) for which in range(len(values))))
    if not is_symbolic(size):
        values = [extents.compacted(each, [axis]) for each in values]
        if not varies([each.shape[axis] for each in values]):
            return values[0].with_axis(
                lax.concatenate([each.array for each in values], axis), axis, (size,)
            )
    # The first part stays where it is, so a cache that is donated grows in place.
    result, starts = extents.placed(values[0], axis, 0, 1, size)[0], [0] * len(call.shape)
    for before, value in pairwise(values):
        starts[axis] += before.shape[axis]
        result = extents.updated(result, value, starts, [1] * len(starts))
    return result


@rule("concatenate")
def _concatenate(call: Call, *operands: Padded) -> Padded:
    return _joined(call, operands, call["dimension"])


@rule("stack")
def _stack(call: Call, *operands: Padded) -> Padded:
    axis = call["axis"]
    shape = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
    places = [each for each in range(len(shape)) if each != axis]
    return _joined(call, [broadcast(each, shape, places) for each in operands], axis)


@rule("unstack")
def _unstack(call: Call, value: Padded) -> list[Padded]:
    axis = call["axis"]
    parts = (call.extents.window(value, axis, at, 1, 1) for at in range(value.shape[axis]))
    return [call.extents.reshape(each, call.shape) for each in parts]


@rule("tile")
def _tile(call: Call, value: Padded) -> Padded:
    pairs = [size for pair in zip(call["reps"], value.shape, strict=True) for size in pair]
    return call.extents.reshape(broadcast(value, pairs, range(1, len(pairs), 2)), call.shape)


@rule("pad")
def _pad(call: Call, value: Padded, filler: Padded) -> Padded:
    for axis, (low, high, gap) in enumerate(call["padding_config"]):
        if (low, high, gap) != (0, 0, 0):
            value, is_filled = call.extents.placed(value, axis, low, gap + 1, call.shape[axis])
            value = Padded(jnp.where(is_filled, value.array, filler.array), value.axes)
    return value


@rule("rev")
def _reverse(call: Call, value: Padded) -> Padded:
    for axis in call["dimensions"]:
        value, size = call.extents.compacted(value, [axis]), value.shape[axis]
        value = Padded(lax.rev(value.array, [axis]), value.axes)
        if is_symbolic(size):
            value = call.extents.window(value, axis, call.extents.padded(size) - size, size, 1)
    return value
