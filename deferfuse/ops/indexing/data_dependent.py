"""Ops whose result's shape, or Python value, depends on data. Only that is read to the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deferfuse.ops.indexing.masks import COORDINATES
from deferfuse.ops.reductions.histograms import OCCURRENCES
from deferfuse.ops.registry import aten, rewrite


def _overlaps(first: Tensor, second: Tensor) -> bool:
    """As in PyTorch, tensors with gaps get the benefit of the doubt."""
    start = max(first.data_ptr(), second.data_ptr())
    end = min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)
    dense = first.is_contiguous() and second.is_contiguous()
    return start < end and dense and first.device == second.device


def _rewrite_with_out(op: Any, out_op: Any) -> Callable[[Callable[..., Tensor]], Any]:
    """Register a rewrite for `op`, and for its `out=` form, whose size is not known beforehand."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @rewrite(out_op)
        def into(*arguments: Any, out: Tensor) -> Tensor:
            if any(isinstance(each, Tensor) and _overlaps(each, out) for each in arguments):
                raise RuntimeError(
                    f"unsupported operation: an input and the out tensor of {op} refer to a "
                    "single memory location. Please clone() the tensor first."
                )
            result = function(*arguments)
            if (out.dtype, out.device) != (result.dtype, result.device):
                raise RuntimeError(
                    f"{op} expected an out tensor of {result.dtype} on {result.device}, "
                    f"but got one of {out.dtype} on {out.device}"
                )
            if out.shape != result.shape:
                out.resize_(result.shape).as_strided_(result.shape, result.stride())
            return out.copy_(result)

        return rewrite(op)(function)

    return register


def true_positions(tensor: Tensor) -> Tensor:
    """The coordinates of the elements that are not zero, as a row for each axis."""
    rows: Tensor = COORDINATES(tensor, int(torch.count_nonzero(tensor)))
    return rows


@_rewrite_with_out(aten.nonzero.default, aten.nonzero.out)
def nonzero(tensor: Tensor) -> Tensor:
    return true_positions(tensor).t()


@_rewrite_with_out(aten.masked_select.default, aten.masked_select.out)
def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    tensor, mask = torch.broadcast_tensors(tensor, mask if mask.ndim else mask.to(tensor.device))
    return tensor.reshape(-1).index_select(0, true_positions(mask.reshape(-1))[0])


@rewrite(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.numel() == 0:
        return torch.empty_like(repeats)
    if repeats.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"repeat_interleave is not implemented for {repeats.dtype}")
    if output_size is not None and output_size > 0:
        return NotImplemented
    least, total = torch.stack([repeats.min(), repeats.sum()]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    if output_size not in (None, total):
        raise RuntimeError("allocated size does not match required size")
    return aten.repeat_interleave(repeats, output_size=total) if total else repeats.new_empty(0)


@_rewrite_with_out(aten.bincount.default, aten.bincount.out)
def bincount(values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {values.dtype}")
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if values.shape == (0,):
        return values.new_zeros(minlength, dtype=torch.int64)
    least, greatest = torch.stack(values.aminmax()).tolist() if values.ndim == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    count = max(greatest + 1, minlength)
    if weights is None:
        counts: Tensor = OCCURRENCES(values, count)
        return counts
    if weights.shape != values.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(count).index_add_(0, values.long(), weights)


@rewrite(aten.equal.default)
def equal(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first.device} and {second.device}! (when checking the arguments of equal)"
        )
    return first.shape == second.shape and bool(torch.eq(first, second).all())


@rewrite(aten._assert_async.default, aten._assert_async.msg)
def assert_true(condition: Tensor, message: str = "") -> None:
    """A deferred check fails an op's results, and this op has none."""
    if not condition:
        raise RuntimeError(message or "Expected Tensor with single nonzero value, but got zero")
