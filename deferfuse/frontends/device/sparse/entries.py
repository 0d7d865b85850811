"""A sparse tensor's entries, whatever its layout."""

import torch
from torch import Tensor

from deferfuse.compat.torch_internals import sparse_parts
from deferfuse.ops.registry import aten


def is_matrix(tensor: Tensor) -> bool:
    layouts = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    return tensor.layout in layouts and tensor.dim() == tensor.sparse_dim() == 2


def entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, or of a compressed matrix."""
    if tensor.is_sparse:
        return sparse_parts(tensor)
    if tensor.layout == torch.sparse_csr:
        indices = aten._convert_indices_from_csr_to_coo(tensor.crow_indices(), tensor.col_indices())
    else:
        parts = tensor.ccol_indices(), tensor.row_indices()
        indices = aten._convert_indices_from_csr_to_coo(*parts, transpose=True)
    return indices, tensor.values()


def from_entries(shape: torch.Size, indices: Tensor, values: Tensor, is_coalesced: bool) -> Tensor:
    options = {"check_invariants": False, "is_coalesced": is_coalesced}
    return torch.sparse_coo_tensor(indices, values, shape, **options)  # type: ignore[arg-type]


def with_values(model: Tensor, values: Tensor) -> Tensor:
    """The same places as `model`, in its layout."""
    if model.is_sparse:
        return from_entries(model.shape, entries(model)[0].clone(), values, model.is_coalesced())
    by_rows = model.layout == torch.sparse_csr
    offsets = model.crow_indices() if by_rows else model.ccol_indices()
    others = model.col_indices() if by_rows else model.row_indices()
    return torch.sparse_compressed_tensor(
        offsets.clone(),
        others.clone(),
        values,
        model.shape,
        layout=model.layout,
        check_invariants=False,
    )


def flat_places(shape: torch.Size, indices: Tensor) -> Tensor:
    places = indices.new_zeros(indices.size(1))
    for row, size in zip(indices, shape, strict=False):
        places = places * size + row
    return places


def is_listed(tensor: Tensor) -> bool:
    """Whether `entries` takes it."""
    return tensor.is_sparse or is_matrix(tensor)
