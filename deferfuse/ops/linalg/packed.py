"""Products with weights of int8 and int4, which stay narrow in memory.

An int4 weight is packed exactly as CUDA or this host's CPU packs it, so it may come from either.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from deferfuse.numerics.sizes import fitted
from deferfuse.ops.dtypes import FLOAT32, INT32, cast, widen
from deferfuse.ops.linalg.matmul import final_product, matrix_product
from deferfuse.ops.linalg.narrow import PRODUCT, require
from deferfuse.ops.registry import Shapes, aten, decomposition, describe, lowering

_GROUP_SIZES = (32, 64, 128, 256)
_ZERO_LEVEL = 8
# A word holds 8 of a run of 32 weights, and four lanes hold the run. A tile has 8 rows.
_RUN, _LANES, _ROWS = 32, 4, 8
_SHIFTS = np.arange(0, 32, 4, dtype=np.int32)


def _int8_results(array: Tensor, weight: Tensor, scales: Tensor) -> list[Tensor]:
    """The CPU's kernel cannot be tried, since it crashes on rows that are not aligned."""
    require(array.dim() == 2 and array.is_floating_point(), "expect A to be a 2D tensor of floats")
    require(weight.dim() == 2 and weight.dtype == torch.int8, "expect B to be a 2D int8 tensor")
    require(weight.size(1) == array.size(1), f"expect B.size(1) == {array.size(1)}")
    require(
        scales.shape == (len(weight),), f"expect scales to be 1d tensor with size {len(weight)}"
    )
    return [array.new_empty(len(array), len(weight))]


@lowering(aten._weight_int8pack_mm, empty_results=_int8_results, **PRODUCT)
def int8_weight_product(array: Array, weight: Array, scales: Array, *, precision: str) -> Array:
    return matrix_product(array, cast(weight, array.dtype).T, precision=precision) * widen(scales)


def _in_packed_order(rows: Array, runs: int) -> Array:
    """The axes become (row, tile, lane, run, nibble). The lanes take pairs in turn."""
    parts = rows.reshape(rows.shape[0], rows.shape[1] // (runs * _RUN), runs, 4, _LANES, 2)
    return lax.collapse(parts.transpose(0, 1, 4, 2, 5, 3), 4, 6)


def _packed_results(weight: Tensor, inner_tiles: int) -> list[Tensor]:
    require(weight.dim() == 2, "_convert_weight_to_int4pack : expect weight to be 2D tensor.")
    require(weight.dtype == torch.uint8, "_convert_weight_to_int4pack : expect weight to be kByte.")
    require(inner_tiles in (2, 4, 8), "innerKTiles must be 2, 4 or 8")
    tiles = -(-weight.size(0) // _ROWS), -(-weight.size(1) // (inner_tiles * 8))
    return [weight.new_empty(*tiles, _ROWS * _LANES, inner_tiles // 2, dtype=torch.int32)]


@lowering(aten._convert_weight_to_int4pack, shapes=Shapes.META, empty_results=_packed_results)
def pack_int4(pairs: Array, inner_tiles: int, *, result: Any) -> Array:
    down, across, _, runs = result.shape
    levels = jnp.stack([pairs >> 4, pairs & 15], -1).reshape(len(pairs), -1).astype(INT32)
    levels = fitted(levels, (down * _ROWS, across * runs * _RUN))
    words = jnp.sum(_in_packed_order(levels, runs) << _SHIFTS, -1, INT32)
    return words.reshape(down, _ROWS, across, _LANES, runs).swapaxes(1, 2).reshape(result.shape)


def _check_int4(
    array: Tensor, depth: int, columns: int, group: int, scales: Tensor
) -> list[Tensor]:
    require(array.dim() == 2 and array.is_floating_point(), "expect A to be a 2D tensor of floats")
    require(array.size(1) == depth, f"expect A to have {depth} columns, but got {array.size(1)}")
    require(group in _GROUP_SIZES, f"expect qGroupSize to be 32, 64, 128 or 256, got {group}")
    wanted = depth // group, columns, 2
    is_right = depth % group == 0 and scales.shape == wanted and scales.dtype == array.dtype
    require(is_right, f"expect qScaleAndZeros to be a {array.dtype} tensor with sizes {wanted}")
    return [array.new_empty(len(array), columns)]


def _int4_results(array: Tensor, weight: Tensor, group: int, scales: Tensor) -> list[Tensor]:
    is_packed = weight.dim() == 4 and weight.dtype == torch.int32 and weight.size(2) == 32
    require(is_packed, "expect B to be a result of _convert_weight_to_int4pack")
    depth = weight.size(1) * weight.size(3) * _RUN
    return _check_int4(array, depth, len(weight) * _ROWS, group, scales)


@lowering(aten._weight_int4pack_mm, empty_results=_int4_results, **PRODUCT)
def int4_weight_product(
    array: Array, weight: Array, group: int, scales: Array, *, precision: str
) -> Array:
    """The sum runs in the packed order, since reordering the activations costs less."""
    down, across, _, runs = weight.shape
    words = weight.reshape(down, across, _ROWS, _LANES, runs).swapaxes(1, 2)
    levels = cast(lax.collapse(words, 0, 2)[..., None] >> _SHIFTS & 15, FLOAT32) - _ZERO_LEVEL
    by_run = jnp.repeat(widen(scales).T, group // _RUN, 2).reshape(2, -1, across, 1, runs, 1)
    values = lax.collapse(cast(levels * by_run[0] + by_run[1], array.dtype), 1)
    rows = lax.collapse(_in_packed_order(array, runs), 1)
    return final_product(rows, values.T, None, precision=precision)


def _cpu_blocks(rows: int) -> list[tuple[slice, int, bool]]:
    """Each run of alike blocks: its rows, a block's count of them, and whether a byte pairs a row
    with one half a block later. Otherwise it pairs neighbours."""
    instructions = torch.backends.cpu.get_cpu_capability()
    size = 64 if instructions == "AVX512" else 32
    whole = rows - rows % size
    runs = (slice(0, whole), size, "AVX" in instructions), (slice(whole, rows), rows % size, False)
    return [each for each in runs if each[0].stop > each[0].start]


@decomposition(aten._convert_weight_to_int4pack_for_cpu)
def pack_int4_for_cpu(levels: Tensor, inner_tiles: int) -> Tensor:
    parts = []
    for rows, size, by_halves in _cpu_blocks(len(levels)):
        blocks = levels[rows].unflatten(0, (-1, size)).mT
        low, high = blocks.chunk(2, 2) if by_halves else (blocks[..., ::2], blocks[..., 1::2])
        parts.append((high * 16 | low).to(torch.uint8).reshape(-1, levels.size(1) // 2))
    return torch.cat(parts)


def _int4_results_for_cpu(array: Tensor, weight: Tensor, group: int, scales: Tensor) -> Any:
    is_packed = weight.dim() == 2 and weight.dtype == torch.uint8 and len(weight) % 16 == 0
    require(is_packed, "expect B to be a result of _convert_weight_to_int4pack_for_cpu")
    return _check_int4(array, 2 * weight.size(1), len(weight), group, scales)


describe(aten._weight_int4pack_mm_for_cpu, shapes=Shapes.META, empty_results=_int4_results_for_cpu)


@decomposition(aten._weight_int4pack_mm_for_cpu)
def int4_weight_product_for_cpu(
    array: Tensor, weight: Tensor, group: int, scales: Tensor
) -> Tensor:
    parts = []
    for rows, size, by_halves in _cpu_blocks(len(weight)):
        pairs = weight[rows].reshape(-1, array.size(1), size // 2)
        levels = torch.stack([pairs & 15, pairs >> 4], 2 if by_halves else 3).flatten(2)
        parts.append(levels.transpose(0, 1).flatten(1))
    levels = torch.cat(parts, 1).unflatten(0, (-1, group)).float() - _ZERO_LEVEL
    scale, zero = scales.float()[:, None].unbind(3)
    return (array.float() @ (levels * scale + zero).flatten(0, 1)).to(array.dtype)
