"""Kernels that serve COO and compressed tensors alike: products, masks and dense copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deferfuse.frontends.device.sparse.entries import (
    entries,
    flat_places,
    is_listed,
    is_matrix,
    with_values,
)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _fit(left: Tensor, right: Tensor, rank: int = 2) -> bool:
    if (left.dim(), right.dim(), left.dtype, left.device) != (
        rank,
        rank,
        right.dtype,
        right.device,
    ):
        return False
    return (*left.shape[:-2], left.size(-1)) == right.shape[:-1] and left.dtype != torch.bool


def _gathered_sum(count: int, rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Any:
    wide = (
        torch.promote_types(dense.dtype, torch.float32)
        if dense.is_floating_point()
        else dense.dtype
    )
    terms = dense.index_select(0, columns).to(wide) * values[:, None]
    return terms.new_zeros(count, dense.size(1)).index_add(0, rows, terms).to(dense.dtype)


def _mm(left: Tensor, right: Tensor) -> Any:
    if not _fit(left, right):
        return NotImplemented
    if is_matrix(left) and _is_dense(right):
        (rows, columns), values = entries(left)
        return _gathered_sum(len(left), rows, columns, values, right)
    if _is_dense(left) and is_matrix(right):
        (rows, columns), values = entries(right)
        return _gathered_sum(right.size(1), columns, rows, values, left.T).T.contiguous()
    return NotImplemented


def _bmm(left: Tensor, right: Tensor) -> Any:
    if not (
        _fit(left, right, 3) and left.is_sparse and left.sparse_dim() == 3 and _is_dense(right)
    ):
        return NotImplemented
    (batches, rows, columns), values = entries(left)
    places = batches * left.size(1) + rows, batches * left.size(2) + columns
    product = _gathered_sum(len(left) * left.size(1), *places, values, right.flatten(0, 1))
    return product.unflatten(0, left.shape[:2]).clone()


def _blend(addend: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, addend.expand_as(product), alpha=beta)


def _addmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _is_dense(addend) or addend.dtype != left.dtype:
        return NotImplemented
    product = _mm(left, right)
    return product if product is NotImplemented else _blend(addend, product, beta, alpha)


def _mv(matrix: Tensor, vector: Tensor) -> Any:
    product = _mm(matrix, vector[:, None]) if _is_dense(vector) else NotImplemented
    return product if product is NotImplemented else product[:, 0].clone()


def _sampled(mask: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    is_right = mask.layout == torch.sparse_csr and is_matrix(mask) and mask.dtype == left.dtype
    is_right &= _is_dense(left) and _is_dense(right) and _fit(left, right)
    if not is_right or mask.shape != (len(left), right.size(1)):
        return NotImplemented
    (rows, columns), values = entries(mask)
    sums = (left.index_select(0, rows) * right.T.index_select(0, columns)).sum(1)
    return with_values(mask, _blend(values, sums, beta, alpha))


def _divisors(matrix: Tensor, reduce: str) -> Any:
    return matrix.crow_indices().diff().clamp(min=1)[:, None] if reduce == "mean" else 1


def _reduced_mm(matrix: Tensor, dense: Tensor, reduce: str) -> Any:
    is_linear = reduce in ("sum", "mean") and matrix.layout == torch.sparse_csr
    product = _mm(matrix, dense) if is_linear and dense.is_floating_point() else NotImplemented
    if product is NotImplemented:
        return product
    return product / _divisors(matrix, reduce), matrix.col_indices().new_empty(0)


def _reduced_mm_backward(
    matrix: Tensor, gradient: Tensor, dense: Tensor, reduce: str, _: Tensor, wanted: list[bool]
) -> Any:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    gradient = gradient / _divisors(matrix, reduce)
    of_matrix = _sampled(matrix, gradient, dense.T, beta=0) if wanted[0] else None
    return of_matrix, _mm(matrix.t(), gradient) if wanted[1] else None


def _mask(source: Tensor, mask: Tensor) -> Any:
    if (source.shape, source.device) != (mask.shape, mask.device) or not is_listed(mask):
        return NotImplemented
    indices, values = entries(mask)
    if _is_dense(source):
        return with_values(mask, source[tuple(indices)])
    if not (source.is_sparse and mask.is_sparse and source.sparse_dim() == mask.sparse_dim()):
        return NotImplemented
    own, own_values = entries(source.coalesce())
    if not len(own_values):
        return with_values(mask, own_values.new_zeros(values.shape))
    places, wanted = flat_places(mask.shape, own), flat_places(mask.shape, indices)
    nearest = torch.searchsorted(places, wanted).clamp(max=len(places) - 1)
    is_found = (places[nearest] == wanted).view(-1, *[1] * mask.dense_dim())
    return with_values(mask, own_values[nearest].masked_fill(~is_found, 0))


def _to_dense(tensor: Tensor, dtype: torch.dtype | None = None, masked: bool | None = None) -> Any:
    if not is_listed(tensor) or dtype is not None or not tensor.sparse_dim():
        return NotImplemented
    indices, values = entries(tensor)
    return values.new_zeros(tensor.shape).index_put_(tuple(indices), values, accumulate=True)


def scaled(op: Callable[..., Tensor], tensor: Tensor, factor: Any) -> Any:
    if op is torch.mul and (not isinstance(tensor, Tensor) or _is_dense(tensor)):
        tensor, factor = factor, tensor
    is_number = not isinstance(factor, Tensor) or (_is_dense(factor) and not factor.ndim)
    if not (is_number and isinstance(tensor, Tensor) and is_listed(tensor)):
        return NotImplemented
    values = entries(tensor)[1] if tensor.is_sparse else tensor.values()
    return with_values(tensor, op(values, factor))


KERNELS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "bmm": _bmm,
    "addmm": _addmm,
    "mv": _mv,
    "mul.Tensor": partial(scaled, torch.mul),
    "sparse_sampled_addmm": _sampled,
    "_sparse_mm_reduce_impl": _reduced_mm,
    "_sparse_mm_reduce_impl_backward": _reduced_mm_backward,
    "sparse_mask": _mask,
    "_to_dense": _to_dense,
}
