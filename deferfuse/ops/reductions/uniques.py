"""`unique` and `unique_consecutive`. The values themselves are never read to the host."""

import torch
from torch import Tensor

from deferfuse.backends.pjrt import client
from deferfuse.ops.indexing.data_dependent import true_positions
from deferfuse.ops.reductions.histograms import OCCURRENCES
from deferfuse.ops.registry import aten, rewrite

# The distinct values, the inverse indices and the counts. Those not asked for are empty.
Uniques = tuple[Tensor, Tensor, Tensor]

_WORTH_COUNTING = 4096  # elements, for the price of one more read


def _refuse_complex(tensor: Tensor) -> None:
    if tensor.is_complex():
        raise NotImplementedError(f"unique is not implemented for {tensor.dtype}")


def _no_indices(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.int64)


def _runs(rows: Tensor, order: Tensor | None, with_inverse: bool, with_counts: bool) -> Uniques:
    """Collapse equal neighbours along axis 0, once the rows are put in `order`."""
    inverse, counts, length = _no_indices(rows), _no_indices(rows), len(rows)
    if length == 0:
        return rows.clone(), inverse, counts
    rows = rows if order is None else rows.index_select(0, order)
    flat = rows.reshape(length, -1)
    changes = (flat[1:] != flat[:-1]).any(1)
    starts_run = torch.cat([changes.new_ones(1), changes])
    if with_inverse:
        inverse = starts_run.cumsum(0) - 1
        inverse = inverse if order is None else inverse.scatter(0, order, inverse)
    starts = true_positions(starts_run)[0]
    if with_counts:
        counts = torch.cat([starts[1:], starts.new_full((1,), length)]) - starts
    return rows.index_select(0, starts), inverse, counts


def _by_counting(flat: Tensor, with_inverse: bool, with_counts: bool) -> Uniques | None:
    """Many integers in a narrow range need no sort, which is XLA's slowest part on the CPU."""
    is_index = flat.dtype in (torch.int32, torch.int64)
    if not is_index or len(flat) < _WORTH_COUNTING or not client.planning_backend().sorts_slowly:
        return None
    least, greatest = torch.stack(flat.aminmax()).tolist()
    if greatest - least >= len(flat):
        return None
    bins = flat - least
    counts = OCCURRENCES(bins, 1 << (greatest - least).bit_length())
    nothing = _no_indices(flat)
    inverse = ((counts > 0).cumsum(0) - 1).index_select(0, bins) if with_inverse else nothing
    used = true_positions(counts)[0]
    counts = counts.index_select(0, used) if with_counts else nothing.clone()
    return (used + least).to(flat.dtype), inverse, counts


def _of_elements(tensor: Tensor, sorts: bool, with_inverse: bool, with_counts: bool) -> Uniques:
    _refuse_complex(tensor)
    flat = tensor.reshape(-1)
    counted = _by_counting(flat, with_inverse, with_counts) if sorts else None
    order = flat.argsort(stable=True) if sorts and counted is None else None
    values, inverse, counts = counted or _runs(flat, order, with_inverse, with_counts)
    return values, inverse.view(tensor.shape) if with_inverse else inverse, counts


def _lexicographic_order(rows: Tensor) -> Tensor:
    """Merges the ranks of neighbouring columns, so that wide rows take few sorts."""
    keys = rows.reshape(len(rows), -1).t().contiguous()
    keys = keys.to(torch.uint8) if keys.dtype == torch.bool else keys
    while len(keys) > 1:
        ranks = torch.searchsorted(keys.sort().values, keys)
        ranks = torch.cat([ranks, ranks[-1:]]) if len(ranks) % 2 else ranks
        keys = ranks[0::2] * (len(rows) + 1) + ranks[1::2]
    return keys[0].argsort(stable=True)


def _of_slices(tensor: Tensor, dim: int, sorts: bool) -> Uniques:
    """Along a dimension, the CPU gives all three results whichever are asked for."""
    _refuse_complex(tensor)
    if tensor.shape.count(0) > (tensor.size(dim) == 0):
        raise RuntimeError("unique cannot be applied with 0 sized dimensions that aren't selected")
    rows = tensor.movedim(dim, 0)
    order = _lexicographic_order(rows) if sorts and len(rows) else None
    values, inverse, counts = _runs(rows, order, with_inverse=True, with_counts=True)
    return values.movedim(0, dim), inverse, counts


@rewrite(aten._unique2.default)
def unique(tensor: Tensor, ordered: bool, with_inverse: bool, with_counts: bool) -> Uniques:
    return _of_elements(tensor, True, with_inverse, with_counts)


@rewrite(aten._unique.default)
def unique_without_counts(tensor: Tensor, ordered: bool, with_inverse: bool) -> tuple[Tensor, ...]:
    return _of_elements(tensor, True, with_inverse, False)[:2]


@rewrite(aten.unique_dim.default)
def unique_dim(tensor: Tensor, dim: int, *wishes: bool) -> Uniques:
    return _of_slices(tensor, dim, sorts=True)


@rewrite(aten.unique_dim_consecutive.default)
def unique_dim_consecutive(tensor: Tensor, dim: int, *wishes: bool) -> Uniques:
    return _of_slices(tensor, dim, sorts=False)


@rewrite(aten.unique_consecutive.default)
def unique_consecutive(
    tensor: Tensor, with_inverse: bool, with_counts: bool, dim: int | None
) -> Uniques:
    if dim is None or (dim == 0 and tensor.ndim == 1):
        return _of_elements(tensor, False, with_inverse, with_counts)
    return _of_slices(tensor, dim, sorts=False)
