"""Packs and pads sequences with one gather, whatever their lengths.

PyTorch's kernels copy a slice for each distinct length, which makes every batch a new graph. Here
they run on the CPU, on the rows' numbers, and so give both their own errors and the rows to take.
Lengths that are on the device go to those kernels as they are, to be refused.
"""

import math
from typing import Any

import torch
from torch import Tensor

from deferfuse.compat.torch_internals import Key, call_kernel
from deferfuse.ops.registry import aten

_PACK, _PAD = aten._pack_padded_sequence.default, aten._pad_packed_sequence.default


def _numbered(rows: Tensor, axes: int, first: int = 0) -> Tensor:
    shape = rows.shape[:axes]
    return torch.arange(first, first + math.prod(shape), device="cpu").view(shape)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if not lengths.is_cpu:
        return call_kernel(_PACK, Key.CompositeExplicitAutograd, padded, lengths, batch_first)
    # PyTorch refuses rows without elements.
    numbers = _numbered(padded, 2) if padded.numel() else torch.empty(padded.shape, device="cpu")
    places, batch_sizes = _PACK(numbers, lengths, batch_first)
    return padded.flatten(0, 1).index_select(0, places.to(padded.device)), batch_sizes


def _pad(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, length: int
) -> tuple[Tensor, Tensor]:
    if not batch_sizes.is_cpu:
        return call_kernel(_PAD, Key.CompositeImplicitAutograd, rows, batch_sizes, False, 0, length)
    places, lengths = _PAD(_numbered(rows, 1, 1), batch_sizes, False, 0, length)
    table = torch.cat([rows.new_full((1, *rows.shape[1:]), padding), rows])
    padded = table.index_select(0, places.flatten().to(rows.device)).unflatten(0, places.shape)
    return padded.transpose(0, 1) if batch_first else padded, lengths


_library = torch.library.Library("aten", "IMPL")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl(_PACK, _pack, _key)
    _library.impl(_PAD, _pad, _key)
