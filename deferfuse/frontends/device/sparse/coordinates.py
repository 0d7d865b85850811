"""Kernels of COO tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deferfuse.frontends.device.sparse import compressed
from deferfuse.frontends.device.sparse.entries import (
    entries,
    flat_places,
    from_entries,
)
from deferfuse.frontends.device.sparse.products import scaled

# Their kernels for the CPU reach the indices and the values only through other ops.
SHARED_WITH_THE_CPU = (
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("empty.memory_format", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"),
    *("resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_", "zeros_like", "zeros.out"),
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"),
    *("_dimI", "_dimV", "is_coalesced", "_coalesced_", "pow.Tensor_Scalar", "sum", "unsqueeze"),
    "is_pinned",
)


def _coalesce(tensor: Tensor) -> Tensor:
    indices, values = entries(tensor)
    distinct, owners = torch.unique(flat_places(tensor.shape, indices), return_inverse=True)
    sums = values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, owners, values)
    merged = indices.new_zeros(len(indices), len(distinct)).index_copy_(1, owners, indices)
    return from_entries(tensor.shape, merged, sums, True)


def _can_add(first: Tensor, second: Any) -> bool:
    is_sparse = isinstance(second, Tensor) and second.is_sparse and second.sparse_dim() > 0
    if not is_sparse or (first.shape, first.device) != (second.shape, second.device):
        return False
    return not first.is_sparse or first.sparse_dim() == second.sparse_dim()


def _add_in_place(target: Tensor, other: Tensor, *, alpha: Any = 1) -> Any:
    if not _can_add(target, other) or not torch.can_cast(other.dtype, target.dtype):
        return NotImplemented
    if target.is_sparse:
        return target.copy_(_add(target, other, alpha=alpha))
    indices, values = entries(other)
    values = (values if alpha == 1 else values * alpha).to(target.dtype)
    return target.index_put_(tuple(indices), values, accumulate=True)


def _add(first: Tensor, second: Tensor, *, alpha: Any = 1) -> Any:
    if not _can_add(first, second):
        return NotImplemented
    if not first.is_sparse:
        dtype = torch.promote_types(first.dtype, second.dtype)
        return _add_in_place(first.to(dtype, copy=True), second, alpha=alpha)
    (indices, values), (more_indices, more) = entries(first), entries(second)
    # Merged, or a momentum would grow at every step.
    more = more if alpha == 1 else more * alpha
    joined = torch.cat([indices, more_indices], 1), torch.cat([values, more])
    return from_entries(first.shape, *joined, False).coalesce()


def _into(out: Tensor, result: Any) -> Any:
    fits = (
        result is not NotImplemented and out.is_sparse and torch.can_cast(result.dtype, out.dtype)
    )
    return out.copy_(result) if fits else NotImplemented


KERNELS: dict[str, Callable[..., Any]] = {
    "_coalesce": _coalesce,
    "add.Tensor": _add,
    "add_.Tensor": _add_in_place,
    "sub.Tensor": lambda first, second, *, alpha=1: _add(first, second, alpha=-alpha),
    "sub_.Tensor": lambda first, second, *, alpha=1: _add_in_place(first, second, alpha=-alpha),
    "mul_.Tensor": lambda tensor, factor: _into(tensor, scaled(torch.mul, tensor, factor)),
    "div.Tensor": partial(scaled, torch.div),
    "div_.Tensor": lambda tensor, factor: _into(tensor, scaled(torch.div, tensor, factor)),
    "mul.out": lambda tensor, factor, *, out: _into(out, scaled(torch.mul, tensor, factor)),
    **compressed.CONVERSIONS,
}


def from_dense(tensor: Tensor, sparse_dim: int | None = None, **options: Any) -> Any:
    layout, dense_dim = options.get("layout") or torch.sparse_coo, options.get("dense_dim") or 0
    if layout in (torch.sparse_csr, torch.sparse_csc) and not options.get("blocksize"):
        return compressed.compress(layout, tensor, options.get("dense_dim"))
    sparse_dim = tensor.dim() - dense_dim if sparse_dim is None else sparse_dim
    if layout != torch.sparse_coo or options.get("blocksize") or not 0 < sparse_dim <= tensor.dim():
        return NotImplemented
    indices = (tensor != 0)[..., None].flatten(sparse_dim).any(-1).nonzero().T.contiguous()
    return from_entries(tensor.shape, indices, tensor[tuple(indices)], True)
