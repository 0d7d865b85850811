"""Between sequences that lie end to end, and the same ones padded to one length."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from deferfuse.ops.dtypes import INT32, cast
from deferfuse.ops.registry import Shapes, aten, lowering, rewrite


def _at(array: Array, *indices: Array) -> Array:
    return array.at[indices].get(mode="clip")


def owners(offsets: Array, total: Any) -> Array:
    """The sequence of each of `total` elements. One that is after the last gets their count."""
    marks = jnp.zeros(total, INT32).at[offsets[1:]].add(1, mode="drop", wrap_negative_indices=False)
    return lax.cumsum(marks)


def _check_offsets(offsets: Sequence[Tensor]) -> None:
    kinds = torch.int32, torch.int64
    if not offsets or any(
        each.dim() != 1 or not len(each) or each.dtype not in kinds for each in offsets
    ):
        raise RuntimeError("Expected offsets to be 1D tensors of int32 or int64, and not empty")


def _padded_results(values: Tensor, offsets: list[Tensor], sizes: list[int], _: Any) -> Any:
    _check_offsets(offsets)
    if len(sizes) != len(offsets):
        raise RuntimeError(f"Got {len(offsets)} offsets, but {len(sizes)} max_lengths")
    return [values.new_empty(len(offsets[0]) - 1, *sizes, *values.shape[1:])]


@lowering(
    aten._jagged_to_padded_dense_forward,
    unrounded={"padding_value"},
    shape_only={"max_lengths"},
    shapes=Shapes.META,
    empty_results=_padded_results,
    pads=True,
)
def to_padded(values: Array, offsets: list[Array], _: Any, padding: Array, *, result: Any) -> Array:
    if values.shape[0] == 0:
        return padding
    rows, is_there = lax.iota(INT32, result.shape[0]), jnp.array(True)
    for level, size in zip(offsets, result.shape[1:], strict=False):
        starts, ends = (cast(_at(level, rows + each), INT32)[..., None] for each in (0, 1))
        rows = starts + lax.iota(INT32, size)
        is_there = is_there[..., None] & (rows < ends)
    is_there = lax.expand_dims(is_there, range(is_there.ndim, len(result.shape)))
    return jnp.where(is_there, _at(values, rows), cast(padding, values.dtype))


def _jagged_results(dense: Tensor, offsets: list[Tensor], total: int) -> Any:
    _check_offsets(offsets)
    if dense.dim() <= len(offsets) or len(dense) != len(offsets[0]) - 1:
        raise RuntimeError(f"{len(offsets[0])} offsets do not fit sizes {tuple(dense.shape)}")
    return [dense.new_empty(total, *dense.shape[len(offsets) + 1 :])]


@lowering(
    aten._padded_dense_to_jagged_forward,
    shape_only={"total_L"},
    accepts=lambda call: call["total_L"] is not None,
    shapes=Shapes.META,
    empty_results=_jagged_results,
    pads=True,
)
def from_padded(dense: Array, offsets: list[Array], _: Any, *, result: Any) -> Array:
    """What the padded tensor does not hold is zero."""
    if 0 in dense.shape:
        return jnp.zeros((), dense.dtype)
    count, places = result.shape[0], []
    rows, is_there = lax.iota(INT32, count), jnp.array(True)
    for axis, level in reversed(list(enumerate(offsets, 1))):
        owner = _at(owners(level := cast(level, INT32), count), rows)
        places.append(place := rows - _at(level, owner))
        is_there &= (place >= 0) & (place < dense.shape[axis]) & (rows < level[-1])
        rows, count = owner, level.shape[0] - 1
    is_there = lax.expand_dims(is_there, range(1, len(result.shape)))
    return jnp.where(is_there, _at(dense, rows, *reversed(places)), jnp.zeros((), dense.dtype))


@rewrite(aten._padded_dense_to_jagged_forward)
def read_the_total(dense: Tensor, offsets: list[Tensor], total: int | None = None) -> Any:
    if total is not None:
        return NotImplemented
    _check_offsets(offsets)
    return aten._padded_dense_to_jagged_forward(dense, offsets, int(offsets[-1][-1]))


@lowering(
    aten._convert_indices_from_csr_to_coo,
    accepts=lambda call: call["crow_indices"].dim() == 1,
    shapes=Shapes.META,
    empty_results=lambda _, columns, is_narrow, *__: [
        columns.new_empty(2, len(columns), dtype=torch.int32 if is_narrow else torch.int64)
    ],
    pads=True,
)
def uncompress(offsets: Array, columns: Array, *, out_int32: bool, transpose: bool) -> Array:
    rows = cast(owners(cast(offsets, INT32), columns.shape[0]), columns.dtype)
    return jnp.stack([columns, rows] if transpose else [rows, columns])


@lowering(aten._convert_indices_from_coo_to_csr, sizes={"size"}, pads=True)
def compress(rows: Array, size: Any, *, out_int32: bool, result: Any) -> Array:
    counts = jnp.zeros(result.shape, INT32).at[cast(rows, INT32) + 1].add(1, mode="drop")
    return lax.cumsum(counts)
