"""What the CPU would make of a call: its results' sizes, strides and dtypes, or its error.

A small call is simply run on the CPU, with made-up data. For a large one the CPU runs a miniature,
which shows the errors, dtypes and layouts. Most ops only copy their results' sizes from their
arguments. For the others the sizes come from the meta device, which is a last resort: it accepts
calls that the CPU refuses, and its first use imports Dynamo. In any doubt the CPU runs the call.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, TypeVar

import torch

from deferfuse.graph.arrays import dense_order, extent
from deferfuse.ops.registry import Shapes
from deferfuse.record.operators import Operator, Values
from deferfuse.record.planning import convolutions
from deferfuse.record.planning.trials import Geometry, Outcome, Trial, byte_span

_Result = TypeVar("_Result")

SMALL = 4096
# An op that does little for each element counts as small up to this many times as far.
_CHEAP_FACTOR = 2048


def _work(trial: Trial) -> float:
    """About the most elements that the call touches, or makes."""
    operator, shapes = trial.operator, [each.shape for each in trial.tensors]
    sizes: list[float] = [extent(each.shape, each.stride()) for each in trial.tensors]
    if operator.maps_over_lists:
        return sum(sizes) + sum(map(math.prod, shapes))
    broadcast = zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes.append(math.prod(max(1, *axis) for axis in broadcast))
    for index in operator.static_numbers:
        value = trial.values[index]
        numbers = value if isinstance(value, list | tuple) else [value]
        # The largest integer means "to the end".
        finite = [each for each in numbers if isinstance(each, int | float) and abs(each) < 2**62]
        sizes.append(math.prod(max(abs(each), 1) for each in finite))
    return max(sizes)


def _is_small(trial: Trial) -> bool:
    is_cheap = Shapes.CHEAP in trial.operator.spec.shapes
    return _work(trial) <= SMALL * (_CHEAP_FACTOR if is_cheap else 1)


def _partly_overlaps(trial: Trial) -> bool:
    """Whether a write may overlap another argument. PyTorch judges this of dense tensors only."""
    for group in trial.shared.values():
        dense = [each for each in group if dense_order(each.shape, each.stride()) is not None]
        spans = sorted({(*byte_span(each), each.shape, each.stride()) for each in dense})
        if any(first[1] > second[0] for first, second in pairwise(spans)):
            return True
    return False


def is_elementwise(operator: Operator) -> bool:
    promotes = operator.lowering is not None and operator.lowering.promotion is not None
    return promotes or torch.Tag.pointwise in operator.op.tags


def copies_sizes(operator: Operator) -> bool:
    is_copied = Shapes.COPIED in operator.spec.shapes
    return is_copied or is_elementwise(operator) or operator.maps_over_lists


def _enlarged(trial: Trial, part: Any, position: int = 0) -> Any:
    if isinstance(part, list):
        return [_enlarged(trial, item, index) for index, item in enumerate(part)]
    return part and part.resized(tuple(map(trial.scale(position).restore, part.shape)))


def _from_miniature(trial: Trial) -> Outcome:
    small = trial.on_cpu(miniature=True)
    enlarge = partial(_enlarged, trial)
    return Outcome(list(map(enlarge, small.results)), list(map(enlarge, small.outs)))


def _is_ordinary(trial: Trial) -> bool:
    """Contiguous tensors of one float dtype, or indices: what meta kernels get right."""
    floats = {each.dtype for each in trial.tensors} - {torch.int64, torch.bool}
    same_float = len(floats) <= 1 and all(each.is_floating_point for each in floats)
    return same_float and all(each.is_contiguous() for each in trial.tensors)


def _corrected(full: Any, on_meta: Any, on_cpu: Any) -> Any:
    """Give a full-size meta result the dtype and the layout that the CPU gave its miniature."""
    if isinstance(full, list):
        return [_corrected(*each) for each in zip(full, on_meta, on_cpu, strict=True)]
    if on_cpu is None:
        return None
    if not isinstance(full, Geometry) or on_meta.shape != on_cpu.shape:
        raise ValueError("the miniatures disagree")
    if any(small <= 1 < size for small, size in zip(on_cpu.shape, full.shape, strict=True)):
        raise ValueError("the miniature does not show the layout")
    return on_cpu.resized(full.shape)


def _from_meta(trial: Trial) -> Outcome | None:
    full = trial.on_meta()
    is_checked = Shapes.UNCHECKED not in trial.operator.spec.shapes
    # A miniature's `out=` may not fit where the real one does.
    with warnings.catch_warnings(action="ignore") if trial.operator.outs else nullcontext():
        on_meta = _attempt(trial.on_meta, True) if is_checked else None
    if on_meta is None:
        return full if _is_ordinary(trial) else None
    on_cpu = trial.on_cpu(miniature=True)
    results = _attempt(_corrected, full.results, on_meta.results, on_cpu.results)
    outs = _attempt(_corrected, full.outs, on_meta.outs, on_cpu.outs)
    if results is not None and outs is not None:
        return Outcome(results, outs)
    return full if on_meta == on_cpu and _is_ordinary(trial) else None


def _attempt(function: Callable[..., _Result], *arguments: Any) -> _Result | None:
    try:
        return function(*arguments)
    except Exception:
        return None


def _infer_large(trial: Trial) -> Outcome | None:
    operator = trial.operator
    if _partly_overlaps(trial):
        return None
    if Shapes.CONVOLUTION in operator.spec.shapes:
        return _attempt(convolutions.infer, trial)
    outcome = _attempt(_from_miniature, trial) if copies_sizes(operator) else None
    return outcome or _attempt(_from_meta, trial)


def infer(operator: Operator, values: Values, numbers: list[torch.Tensor]) -> Outcome:
    """Raises what the CPU would. Of tensors other than `numbers`, only the metadata is used."""
    trial = Trial(operator, values, numbers)
    if Shapes.META in operator.spec.shapes:
        return trial.on_meta()
    if Shapes.UNREAD in operator.spec.shapes:
        return trial.on_cpu()
    return (None if _is_small(trial) else _infer_large(trial)) or trial.on_cpu()
