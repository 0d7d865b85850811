"""Kernels for the FBGEMM ops that TorchRec's jagged tensors and unsharded modules call.

They are written in ATen ops, and so fuse with their neighbours. FBGEMM supplies the gradients.
"""

from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Permuted = tuple[Tensor, Tensor, Tensor | None]

aten: Any = torch.ops.aten
_fbgemm: Any = torch.ops.fbgemm
_KERNELS: list[Callable[..., Any]] = []
_library = torch.library.Library("fbgemm", "IMPL")


def _kernel(function: Callable[..., Any]) -> Any:
    """Implement the op of this name."""
    _KERNELS.append(function)
    return function


@_kernel
def asynchronous_inclusive_cumsum(lengths: Tensor) -> Tensor:
    return lengths.flatten().cumsum(0, dtype=lengths.dtype).view(lengths.shape)


@_kernel
def asynchronous_exclusive_cumsum(lengths: Tensor) -> Tensor:
    return asynchronous_inclusive_cumsum(lengths) - lengths


@_kernel
def asynchronous_complete_cumsum(lengths: Tensor) -> Tensor:
    if lengths.ndim not in (1, 2):
        raise RuntimeError(f"Lengths must have 1 or 2 dimensions, but have {lengths.ndim}.")
    return torch.constant_pad_nd(lengths.cumsum(-1, dtype=lengths.dtype), [1, 0])


def _started(starts: Tensor, total: int) -> Tensor:
    """How many segments have begun by each element. Unlike a search, this can be padded."""
    marks = starts.new_zeros(total + 1).index_add_(
        0, starts.clamp(max=total), torch.ones_like(starts)
    )
    return marks[:total].cumsum(0, dtype=starts.dtype)


def _members(starts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` elements, the segment that holds it and its place there."""
    segments = _started(starts, total) - 1
    places = torch.arange(total, dtype=starts.dtype, device=starts.device)
    return segments, places - starts.index_select(0, segments)


@_kernel
def offsets_range(offsets: Tensor, total: int) -> Tensor:
    return _members(offsets, total)[1]


@_kernel
def segment_sum_csr(batch_size: int, bounds: Tensor, values: Tensor) -> Tensor:
    # Differences of running sums would lose a float's small segments.
    slots = _started(bounds * batch_size, len(values))
    return values.new_zeros(len(bounds) + 1).index_add_(0, slots, values)[1:-1].clone()


def _sources(order: Tensor, lengths: Tensor, total: int | None) -> Tensor:
    """Where each element comes from when segments of these lengths are taken in `order`."""
    taken = lengths.index_select(0, order)
    total = int(taken.sum()) if total is None else total
    segments, places = _members(asynchronous_exclusive_cumsum(taken), total)
    starts = asynchronous_exclusive_cumsum(lengths).index_select(0, order)
    return starts.index_select(0, segments) + places


@_kernel
def permute_2D_sparse_data(
    order: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> Permuted:
    sources = _sources(order, lengths.sum(1), total)
    moved = None if weights is None else weights.index_select(0, sources)
    return lengths.index_select(0, order), values.index_select(0, sources), moved


@_kernel
def permute_2D_sparse_data_input1D(
    order: Tensor, lengths: Tensor, values: Tensor, stride: int, *rest: Any
) -> Permuted:
    lengths, values, weights = permute_2D_sparse_data(
        order, lengths.reshape(-1, stride), values, *rest
    )
    return lengths.flatten(), values, weights


@_kernel
def permute_1D_sparse_data(order: Tensor, lengths: Tensor, values: Tensor, *rest: Any) -> Permuted:
    return permute_2D_sparse_data_input1D(order, lengths, values, 1, *rest)


@_kernel
def jagged_to_padded_dense_forward(*arguments: Any) -> Any:
    return aten._jagged_to_padded_dense_forward(*arguments)


@_kernel
def jagged_to_padded_dense_backward(*arguments: Any) -> Any:
    return aten._padded_dense_to_jagged_forward(*arguments)


@_kernel
def dense_to_jagged_forward(*arguments: Any) -> Any:
    return aten._padded_dense_to_jagged_forward(*arguments)


@_kernel
def kt_regroup_arguments(embeddings: Tensor, *layout: Any) -> Any:
    """The tables stay on the host, which is where they are read."""
    return _fbgemm.kt_regroup_arguments(torch.empty(0, device="cpu"), *layout)


@_kernel
def permute_multi_embedding_function(
    tensors: list[Tensor],
    moves: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    widths: list[int],
    reverse: bool = False,
) -> list[Tensor]:
    pieces: list[dict[tuple[int, int], list[Tensor]]] = [defaultdict(list) for _ in widths]
    for source, target, start, place, width, *_ in moves.tolist():
        if reverse:
            source, target, start, place = target, source, place, start
        pieces[target][place, width].append(tensors[source].narrow(1, start, width))
    results = []
    for parts, total in zip(pieces, widths, strict=True):
        columns, end = [], 0
        # In a gradient, a key that was used twice has two parts, and an unused one leaves a gap.
        for (place, width), (first, *others) in sorted(parts.items()):
            if place > end:
                columns.append(first.new_zeros(len(first), place - end))
            columns.append(sum(others, first))
            end = place + width
        if end < total or not columns:
            columns.append(tensors[0].new_zeros(len(tensors[0]), total - end))
        results.append(torch.cat(columns, 1))
    return results


@_kernel
def permute_multi_embedding(*arguments: Any) -> list[Tensor]:
    return permute_multi_embedding_function(*arguments)


@_kernel
def regroup_keyed_tensor(tensors: list[Tensor], *layout: Any) -> list[Tensor]:
    return permute_multi_embedding_function(tensors, *kt_regroup_arguments(tensors[0], *layout))


def adapt(package: ModuleType) -> None:
    for function in _KERNELS:
        if hasattr(_fbgemm, function.__name__):
            _library.impl(function.__name__, function, "PrivateUse1")
