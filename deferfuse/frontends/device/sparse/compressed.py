"""Kernels of CSR and CSC matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deferfuse.frontends.device.sparse.entries import entries, from_entries, is_matrix
from deferfuse.ops.registry import aten

# Their kernels for the CPU reach the indices and the values only through other ops.
SHARED_WITH_THE_CPU = (
    *("crow_indices", "col_indices", "ccol_indices", "row_indices", "values", "_nnz", "is_pinned"),
    *("sparse_dim", "dense_dim", "empty.memory_format", "empty_like", "zeros_like", "clone"),
    *("copy_", "zero_", "fill_.Scalar", "resize_", "resize_as_sparse_", "mul.Scalar", "sum"),
)


def compress(layout: torch.layout, tensor: Tensor, dense_dim: int | None = None) -> Any:
    is_dense_matrix = tensor.layout == torch.strided and tensor.dim() == 2
    if not (is_matrix(tensor) or is_dense_matrix) or dense_dim is not None:
        return NotImplemented
    listed = tensor.to_sparse() if tensor.layout != torch.sparse_coo else tensor
    listed = (listed if layout == torch.sparse_csr else listed.t()).coalesce()
    (rows, columns), values = entries(listed)
    offsets = aten._convert_indices_from_coo_to_csr(rows, len(listed))
    return torch.sparse_compressed_tensor(
        offsets,
        columns.clone(),
        values.clone(),
        tensor.shape,
        layout=layout,
        check_invariants=False,
    )


def _convert(
    tensor: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: Any = None
) -> Any:
    if not is_matrix(tensor) or blocksize is not None or dense_dim is not None:
        return NotImplemented
    if layout in (torch.sparse_csr, torch.sparse_csc):
        return compress(layout, tensor)
    if layout not in (None, torch.sparse_coo):
        return NotImplemented
    indices, values = entries(tensor)
    return from_entries(tensor.shape, indices, values.clone(), tensor.layout == torch.sparse_csr)


CONVERSIONS: dict[str, Callable[..., Any]] = {
    "_to_sparse": _convert,
    "_to_sparse_csr": partial(compress, torch.sparse_csr),
    "_to_sparse_csc": partial(compress, torch.sparse_csc),
}
KERNELS = {
    **CONVERSIONS,
    "_to_sparse.sparse_dim": lambda tensor, count: (
        _convert(tensor) if count == 2 else NotImplemented
    ),
}
