"""Products of groups of rows, each with its own matrix."""

from typing import Any

import torch
from torch import Tensor

from deferfuse.tpu.devices import require_on_device


class _RaggedDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, sizes: Tensor) -> Any:
        ctx.save_for_backward(rows, matrices, sizes)
        return torch.ops.deferfuse.ragged_dot(rows, matrices, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, matrices, sizes = ctx.saved_tensors
        of_rows = torch.ops.deferfuse.ragged_dot(gradient, matrices.mT, sizes)
        return of_rows, torch.ops.deferfuse.ragged_dot(rows.T, gradient, sizes), None


def _checked(name: str, lhs: Tensor, rhs: Tensor, sizes: Tensor, rank: int) -> list[Tensor]:
    require_on_device(name, lhs, rhs, sizes)
    fits = (lhs.dim(), rhs.dim(), sizes.dim()) == (2, rank, 1) and (
        rhs.shape[:2] == (len(sizes), lhs.shape[1]) if rank == 3 else len(lhs) == len(rhs)
    )
    if not fits:
        raise RuntimeError(
            f"{name} expected sizes (m, k), {'(g, k, n)' if rank == 3 else '(m, n)'} and (g,), but "
            f"got {list(lhs.shape)}, {list(rhs.shape)} and {list(sizes.shape)}."
        )
    if sizes.is_floating_point() or sizes.is_complex():
        raise RuntimeError(f"{name} expected group_sizes of integers, but got {sizes.dtype}.")
    dtype = torch.promote_types(lhs.dtype, rhs.dtype)
    return [lhs.to(dtype), rhs.to(dtype), sizes]


def ragged_dot(
    lhs: Tensor, rhs: Tensor, group_sizes: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Each group of `lhs`'s rows times its own matrix of `rhs`. Rows after the last give zeros."""
    result: Tensor = _RaggedDot.apply(*_checked("ragged_dot", lhs, rhs, group_sizes, 3))
    return result if out is None else out.resize_as_(result).copy_(result)


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    """The gradient of `ragged_dot`'s `rhs`."""
    rows, gradient, sizes = _checked("ragged_dot_weight_grad", lhs, grad_output, group_sizes, 2)
    result: Tensor = torch.ops.deferfuse.ragged_dot(rows.detach().T, gradient.detach(), sizes)
    return result
