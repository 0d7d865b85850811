"""Pads the values of a jagged tensor, so that batches share a few shapes."""

import torch
from torch import Tensor


def _packed_axis(name: str, nested: Tensor) -> int:
    """The axis of its values along which the sequences lie end to end."""
    if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
        raise TypeError(f"{name} expected a nested tensor with the layout torch.jagged.")
    pairs = enumerate(zip(nested.shape[1:], nested.values().shape, strict=True))
    return next(axis for axis, (outer, inner) in pairs if str(outer) != str(inner))


def _with_values(nested: Tensor, values: Tensor, axis: int) -> Tensor:
    offsets, lengths = nested.offsets(), nested.lengths()  # type: ignore[attr-defined]
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, axis + 1)


def align_jagged_to_multiple(nt: Tensor, multiple: int = 128, padding_value: float = 0.0) -> Tensor:
    """The same sequences, followed by as much padding as makes their total a multiple."""
    axis = _packed_axis("align_jagged_to_multiple", nt)
    if multiple < 1:
        raise ValueError(f"multiple must be positive, but got {multiple}.")
    values = nt.values()
    widths = [0, 0] * (values.dim() - axis - 1) + [0, -values.shape[axis] % multiple]
    return _with_values(nt, torch.nn.functional.pad(values, widths, value=padding_value), axis)


def strip_jagged_padding(nt: Tensor, valid_tokens: int | None = None) -> Tensor:
    """Without `valid_tokens` it reads the last offset, which waits for the device."""
    axis = _packed_axis("strip_jagged_padding", nt)
    count = int(nt.offsets()[-1]) if valid_tokens is None else valid_tokens  # type: ignore[attr-defined]
    return _with_values(nt, nt.values().narrow(axis, 0, count), axis)
