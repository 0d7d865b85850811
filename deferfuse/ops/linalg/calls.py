"""Linear algebra that reads `info` on the host, or that depends on a tensor's strides."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deferfuse.compat.torch_internals import Op
from deferfuse.ops import schemas
from deferfuse.ops.linalg.solvers import are_vectors
from deferfuse.ops.registry import aten, rewrite


def _rewrite_each_form(packet: Any, function: Callable[..., Any]) -> None:
    """`function` takes the overload first, and gets any `out=` tensors among its keywords."""
    for op in schemas.overloads(packet):
        rewrite(op)(partial(function, op))


@rewrite(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    """Raise at the call, as on CUDA: programs catch this error, to add jitter and try again."""
    aten._linalg_check_errors(info.cpu(), name, is_matrix=is_matrix)


def _check_afterwards(name: str, op: Op, matrix: Tensor, *rest: Any, **keywords: Any) -> Any:
    if not keywords.pop("check_errors"):
        return NotImplemented
    results = op(matrix, *rest, **keywords)
    check_errors(results[-1], name, is_matrix=matrix.dim() == 2)
    return results


for _packet, _name in (
    (aten.linalg_cholesky_ex, "linalg.cholesky_ex"),
    (aten.linalg_inv_ex, "linalg.inv_ex"),
    (aten.linalg_lu_factor_ex, "torch.linalg.lu_factor_ex"),
    (aten._linalg_solve_ex, "torch.linalg.solve_ex"),
):
    _rewrite_each_form(_packet, partial(_check_afterwards, _name))


def _factor_transpose(op: Op, matrix: Tensor, **outs: Tensor) -> Any:
    """The CPU factors the transpose of a contiguous real matrix, and autograd counts on that."""
    if matrix.dim() < 2 or matrix.is_complex() or not matrix.is_contiguous():
        return NotImplemented
    if matrix.mT.is_contiguous() or matrix.shape[-1] != matrix.shape[-2]:
        return NotImplemented
    return op(matrix.mT, **outs)


_rewrite_each_form(aten._linalg_det, _factor_transpose)
_rewrite_each_form(aten._linalg_slogdet, _factor_transpose)


def _into(out: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"Expected a result of {result.dtype} to be castable to {out.dtype}.")
    if out.numel() and out.shape != result.shape:
        message = f"An output with one or more elements was resized to {list(result.shape)}."
        warnings.warn(message, stacklevel=2)
    return out.resize_(result.shape).copy_(result)


if hasattr(aten, "cholesky"):

    @rewrite(*schemas.overloads(aten.cholesky))
    def cholesky(matrix: Tensor, upper: bool, *, out: Tensor | None = None) -> Tensor:
        factor, info = torch.linalg.cholesky_ex(matrix, upper=upper)
        check_errors(info, "cholesky", is_matrix=matrix.dim() == 2)
        return factor if out is None else _into(out, factor)


@rewrite(aten.linalg_lstsq.default)
def least_squares(matrix: Tensor, sides: Tensor, rcond: float | None, *, driver: str | None) -> Any:
    """The drivers that return residuals, whose shape depends on the rank."""
    driver = driver and driver.lower()
    if driver not in ("gels", "gelsd", "gelss"):
        return NotImplemented
    solution, residuals, rank, values = aten.linalg_lstsq(
        matrix, sides, 0 if driver == "gels" else rcond
    )
    rows, columns = matrix.shape[-2:]
    if driver == "gels":
        # LAPACK refuses a deficient rank, except that of a matrix of zeros.
        info = torch.where(rank < min(rows, columns), rank + 1, 0).int() * (rank > 0)
        check_errors(info, "torch.linalg.lstsq", is_matrix=info.dim() == 0)
    else:
        values = torch.linalg.svdvals(matrix).expand(*rank.shape, -1).contiguous()
    if rows > columns and (driver == "gels" or bool((rank == columns).all())):
        fitted, wanted = (
            (solution[..., None], sides[..., None])
            if are_vectors(matrix, sides)
            else (solution, sides)
        )
        residuals = (matrix @ fitted - wanted).abs().square().sum(-2)
    return solution, residuals, rank.new_empty(0) if driver == "gels" else rank, values
