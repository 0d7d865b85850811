"""Collectives along any axis, or of ragged rows, in terms of PyTorch's functional ones."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deferfuse.compat import process_groups

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def _named(group: dist.ProcessGroup | None) -> tuple[int, str]:
    size = dist.get_world_size(group)  # it raises if there is no group
    return size, (group or dist.group.WORLD).group_name  # type: ignore[union-attr]


def all_gather_dim(input: Tensor, dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor, joined along `dim`. It has no gradient."""
    input.size(dim)  # PyTorch's error for a bad one
    rows = input.detach().movedim(dim, 0).contiguous()
    return process_groups.gathered(rows, *_named(group)).movedim(0, dim).contiguous()


def reduce_scatter_dim(
    input: Tensor, dim: int, group: dist.ProcessGroup | None = None, reduce_op: str = "sum"
) -> Tensor:
    """This rank's chunk, along `dim`, of the reduction over all ranks. It has no gradient."""
    size, name = _named(group)
    if reduce_op not in _REDUCTIONS:
        raise ValueError(f"reduce_op must be one of {_REDUCTIONS}, not {reduce_op!r}.")
    if input.size(dim) % size:
        raise ValueError(f"Dimension {dim} of {list(input.shape)} does not divide by {size} ranks.")
    rows = input.detach().movedim(dim, 0).contiguous()
    return process_groups.scattered(rows, reduce_op, size, name).movedim(0, dim).contiguous()


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, size: int, name: str) -> Tensor:
        ctx.group = size, name
        return process_groups.gathered(rows.contiguous(), size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return process_groups.scattered(gradient.contiguous(), "sum", *ctx.group), None, None


def ragged_all_to_all(
    operand: Tensor,
    output: Tensor,
    input_offsets: Tensor,
    send_sizes: Tensor,
    output_offsets: Tensor,
    recv_sizes: Tensor,
    process_group_name: str,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`output`, with each rank's slice of its `operand` at the offset that the sender gives.

    No size is read by the host, so every rank gathers all the operands and picks its rows.
    """
    group = process_groups.group_named(process_group_name)
    size, tables = group.size(), (input_offsets, send_sizes, output_offsets, recv_sizes)
    if any(each.shape != (len(send_sizes),) for each in tables) or len(send_sizes) % size:
        raise ValueError(
            f"ragged_all_to_all expected four vectors with as many entries for each of {size} "
            f"ranks, but got sizes {[list(each.shape) for each in tables]}."
        )
    if operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        raise ValueError(
            f"ragged_all_to_all expected rows of one size and dtype, but got {operand.dtype} "
            f"{list(operand.shape)} and {output.dtype} {list(output.shape)}."
        )
    everyones = _Gathered.apply(operand, size, process_group_name)
    told = process_groups.gathered(torch.stack(tables[:3]).long(), size, process_group_name)
    sources, counts, starts = told.view(size, 3, size, -1)[:, :, group.rank()].transpose(0, 1)
    is_right = (counts == recv_sizes.view(size, -1)) & (counts >= 0)
    is_inside = (sources >= 0) & (sources + counts <= len(operand))
    is_inside &= (starts >= 0) & (starts + counts <= len(output))
    first_rows = torch.arange(size, device=operand.device)[:, None] * len(operand) + sources
    within = torch.arange(len(output), device=operand.device)[:, None] - starts.flatten()
    is_covered = (within >= 0) & (within < counts.flatten())
    index = torch.where(is_covered, within + first_rows.flatten(), 0).amax(1)
    # Bad offsets or sizes become a bad index, which raises where the result is read.
    index = torch.where((is_right & (is_inside | (counts == 0))).all(), index, -1)
    is_received = is_covered.any(1).view(-1, *[1] * (output.dim() - 1))
    result = torch.where(is_received, everyones.index_select(0, index), output)
    return result if out is None else out.resize_as_(result).copy_(result)


def _together(works: list[Any]) -> dist.Work:
    from deferfuse.distributed.work import CombinedWork

    return CombinedWork(works)


def send(tensors: Sequence[Tensor], dst: int, tag: int) -> dist.Work:
    return _together([dist.isend(each, dst, tag=tag) for each in tensors])


def recv(tensors: Sequence[Tensor], src: int, tag: int) -> dist.Work:
    return _together([dist.irecv(each, src, tag=tag) for each in tensors])
