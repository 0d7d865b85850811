"""`x[indices]` and `x[indices] = values`, with integer tensors and masks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from deferfuse.ops import dtypes, ranges
from deferfuse.ops.indexing.selections import Selection, checked
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering, rewrite

Indices = Sequence[torch.Tensor | None]


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_no_mask(arguments: Arguments) -> bool:
    return not any(map(_is_mask, arguments["indices"]))


def _needs_no_count(arguments: Arguments) -> bool:
    """Whether there is no mask, or a lone one whose elements all get the same values."""
    if _has_no_mask(arguments):
        return True
    given = [(axis, each) for axis, each in enumerate(arguments["indices"]) if each is not None]
    if len(given) > 1 or "values" not in arguments:
        return False
    (axis, mask), values = given[0], arguments["values"]
    later_axes = arguments["self"].ndim - axis - mask.ndim
    return later_axes >= 0 and (values.ndim <= later_axes or values.shape[-later_axes - 1] == 1)


def _select(array: Array, indices: list[Array | None], require: Require) -> Selection:
    safe = {
        axis: checked(index, array.shape[axis], require, IndexError, wraps=True)
        for axis, index in enumerate(indices)
        if index is not None
    }
    return Selection.of_slices(array.shape, safe)


def _indices_fit(call: Arguments) -> ranges.Verdict:
    indices = [each for each in call["indices"] if each is not None]
    is_masked = indices[0].dtype in (dtypes.BOOL, dtypes.BYTE)
    if is_masked or ("values" in call and any(each.size == 0 for each in indices)):
        return True
    pairs = zip(call["indices"], call["self"].shape, strict=False)
    return ranges.all_of(each.lies_in(-size, size - 1) for each, size in pairs if each is not None)


def _put_values(call: Arguments) -> ranges.Range | None:
    return None if call["accumulate"] else ranges.copies("self", "values")(call)


@lowering(
    aten.index.Tensor,
    aten._unsafe_index.Tensor,
    accepts=_has_no_mask,
    shapes=Shapes.COPIED,
    pads=True,
    checks=_indices_fit,
    on_host=True,
    range=ranges.copies("self"),
)
def index(array: Array, indices: list[Array | None], *, require: Require) -> Array:
    return _select(array, indices, require).read(array)


def _put_under_mask(array: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    later_axes = array.ndim - axis - mask.ndim
    mask = dtypes.cast(mask, dtypes.BOOL).reshape(mask.shape + (1,) * later_axes)
    if (split := values.ndim - later_axes) > 0:
        spread = (1,) * (mask.ndim - later_axes)
        values = values.reshape(values.shape[: split - 1] + spread + values.shape[split:])
    values = dtypes.cast(values, array.dtype)
    return jnp.where(mask, array + values if accumulate else values, array)


@lowering(
    aten.index_put,
    aten._index_put_impl,
    aten._unsafe_index_put,
    accepts=_needs_no_count,
    shapes=Shapes.COPIED,
    pads=True,
    checks=_indices_fit,
    on_host=True,
    range=_put_values,
)
def index_put(
    array: Array,
    indices: list[Array | None],
    values: Array,
    accumulate: bool,
    unsafe: bool = False,
    *,
    require: Require,
) -> Array:
    axis, first = next((axis, each) for axis, each in enumerate(indices) if each is not None)
    if first.dtype in (dtypes.BOOL, dtypes.BYTE):
        return _put_under_mask(array, axis, first, values, accumulate)
    if any(each is not None and each.size == 0 for each in indices):
        return array
    selection = _select(array, indices, require)
    return selection.add(array, values) if accumulate else selection.write(array, values)


def _without_masks(tensor: torch.Tensor, indices: Indices) -> Indices:
    """Replace each mask with the positions of its true elements. A CPU mask costs no wait."""
    expanded: list[torch.Tensor | None] = []
    for each in indices:
        if each is None or not _is_mask(each):
            expanded.append(each)
            continue
        if each.shape != tensor.shape[len(expanded) :][: each.ndim]:
            raise IndexError(
                f"The shape of the mask {list(each.shape)} does not match the shape of the "
                f"indexed tensor {list(tensor.shape)} at index {len(expanded)}"
            )
        expanded += each.nonzero().unbind(1)
    return expanded


def _with_device_indices(
    op: Callable[..., Any], tensor: torch.Tensor, indices: Indices, *rest: Any, **keywords: Any
) -> Any:
    """Call `op` again with indices that its lowering takes, unless these already are such."""
    arguments = {"self": tensor, "indices": indices, **({"values": rest[0]} if rest else {})}
    lowered = _needs_no_count(arguments)
    on_host = any(each is not None and each.is_cpu and each.ndim for each in indices)
    if tensor.is_cpu or (lowered and not on_host):
        return NotImplemented
    indices = indices if lowered else _without_masks(tensor, indices)
    uploaded = [None if each is None else each.to(tensor.device) for each in indices]
    return op(tensor, uploaded, *rest, **keywords)


for _op in (
    *(aten.index.Tensor, aten.index.Tensor_out, aten._unsafe_index.Tensor),
    *(aten.index_put.default, aten.index_put_.default, aten.index_put.out),
    *(aten._index_put_impl.default, aten._index_put_impl_.default, aten._unsafe_index_put.default),
):
    rewrite(_op)(partial(_with_device_indices, _op))
