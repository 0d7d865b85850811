"""What the CPU would make of a call: its results' sizes, strides and dtypes, or its error.

A small call is simply run on the CPU, with made-up data. A large one is run on the meta device,
which accepts calls that the CPU refuses and differs in some strides. So its answer counts only if
it agrees with the CPU on a miniature of the call; if not, the CPU runs the call at full size.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from deferfuse.graph.arrays import Sizes, dense_order, dense_strides, extent, memory_order
from deferfuse.ops import schemas
from deferfuse.record.operators import Operator, Values, map_tensors, tensors_in
from deferfuse.record.signature import storage_id

SMALL = 4096
_MINIATURE = 3


@dataclass(frozen=True)
class Geometry:
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError(
                "Sparse, quantized and nested tensors are not supported on the tpu device."
            )
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())


@dataclass(frozen=True)
class Outcome:
    """Each part is a Geometry, None or a list of them."""

    results: list[Any]  # one for each return of the schema
    outs: list[Any]  # one for each `out=` argument, which the op may have resized

    def is_empty(self) -> bool:
        leaves = [
            leaf for part in self.results for leaf in (part if isinstance(part, list) else [part])
        ]
        return all(leaf is None or 0 in leaf.shape for leaf in leaves)


def _miniature(sizes: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    small = tuple(min(size, _MINIATURE) for size in sizes)
    packed = dense_strides(small, dense_order(sizes, strides) or memory_order(strides))
    return small, tuple(new if old else 0 for new, old in zip(packed, strides, strict=True))


class _Trial:
    """Runs one call on stand-ins for its tensors. `numbers` are 0-dim CPU tensors to use as they are."""

    def __init__(self, operator: Operator, values: Values, numbers: list[torch.Tensor]) -> None:
        self.operator = operator
        self.values = values
        self.numbers = {id(each) for each in numbers}
        self.tensors = [each for each in tensors_in(values) if id(each) not in self.numbers]
        written = {
            storage_id(each) for index in operator.written for each in tensors_in(values[index])
        }
        self.shared: dict[int, list[torch.Tensor]] = {}
        for tensor in self.tensors:
            if storage_id(tensor) in written:
                self.shared.setdefault(storage_id(tensor), []).append(tensor)
        self.shared = {
            storage: group for storage, group in self.shared.items() if len(set(map(id, group))) > 1
        }

    def is_small(self) -> bool:
        sizes = [max(each.numel(), extent(each.shape, each.stride())) for each in self.tensors]
        for argument, varying, value in zip(
            self.operator.arguments, self.operator.varying, self.values, strict=True
        ):
            if not varying and schemas.type_name(argument) in ("SymInt", "number", "int"):
                numbers = value if isinstance(value, list | tuple) else [value]
                sizes.append(
                    math.prod(
                        max(abs(each), 1)
                        for each in numbers
                        if isinstance(each, int | float) and math.isfinite(each)
                    )
                )
        return max(sizes, default=0) <= SMALL

    def may_overlap(self) -> bool:
        for group in self.shared.values():
            spans = sorted({(*_span(each), each.shape, each.stride()) for each in group})
            if any(first[1] > second[0] for first, second in zip(spans, spans[1:], strict=False)):
                return True
        return False

    def is_ordinary(self) -> bool:
        """Contiguous tensors of one float dtype, or indices: the case that meta kernels get right."""
        floats = {each.dtype for each in self.tensors} - {torch.int64, torch.bool}
        same_float = len(floats) <= 1 and all(each.is_floating_point for each in floats)
        return same_float and all(each.is_contiguous() for each in self.tensors)

    def _stand_ins(self, device: str, fill: int, shrink: bool) -> Values:
        made: dict[int, torch.Tensor] = {}
        stores: dict[int, tuple[int, torch.UntypedStorage]] = {}
        if device == "cpu" and not shrink:
            for storage, group in self.shared.items():
                start = min(_span(each)[0] for each in group) // 16 * 16
                size = max(_span(each)[1] for each in group) - start
                stores[storage] = (
                    start,
                    torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage(),
                )

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self.numbers or id(tensor) in made:
                return made.get(id(tensor), tensor)
            sizes, strides = tuple(tensor.shape), tensor.stride()
            if shrink:
                sizes, strides = _miniature(sizes, strides)
            result = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device)
            if storage_id(tensor) in stores:
                start, store = stores[storage_id(tensor)]
                result.set_(
                    store, tensor.storage_offset() - start // tensor.itemsize, sizes, strides
                )
            if device == "cpu":
                inexact = tensor.dtype.is_floating_point or tensor.dtype.is_complex
                result.as_strided((extent(sizes, strides),), (1,)).fill_(1 if inexact else fill)
            torch._C._set_conj(result, tensor.is_conj())
            torch._C._set_neg(result, tensor.is_neg())
            return made.setdefault(id(tensor), result)

        values: Values = map_tensors(stand_in, self.values)
        for index, argument in enumerate(self.operator.arguments):
            if shrink and schemas.type_name(argument) == "SymInt" and values[index] is not None:
                value = values[index]
                values[index] = (
                    [min(each, _MINIATURE) for each in value]
                    if isinstance(value, list)
                    else min(value, _MINIATURE)
                )
        return self.operator.replaced(
            values, device=torch.device(device), generator=torch.Generator(), pin_memory=None
        )

    def _run(self, device: str, fill: int, shrink: bool) -> Outcome:
        values = self._stand_ins(device, fill, shrink)
        draws = self.operator.random and "generator" not in self.operator.names
        with _same_random_state() if draws else contextlib.nullcontext():
            results = self.operator.as_list(self.operator.call(values))
        outs = [values[index] for index in self.operator.outs]
        return Outcome(map_tensors(Geometry.of, results), map_tensors(Geometry.of, outs))

    def on_meta(self, shrink: bool = False) -> Outcome:
        return self._run("meta", 0, shrink)

    def on_cpu(self, shrink: bool = False) -> Outcome:
        try:
            return self._run("cpu", 0, shrink)
        except Exception as error:
            # Zero is a good index and a bad divisor. An error about the call comes either way.
            with contextlib.suppress(Exception):
                return self._run("cpu", 1, shrink)
            raise error from None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (
        start + extent(tensor.shape, tensor.stride())
    ) * tensor.itemsize


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    state = torch.default_generator.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _or_none(run: Any, shrink: bool) -> Outcome | None:
    try:
        with warnings.catch_warnings(action="ignore") if shrink else contextlib.nullcontext():
            return run(shrink)  # type: ignore[no-any-return]
    except Exception:
        return None


def _corrected(full: Any, on_meta: Any, on_cpu: Any) -> Any:
    """Give a full-size meta result the dtype and the layout that the CPU gave its miniature."""
    if isinstance(full, list) and len(full) == len(on_meta) == len(on_cpu):
        return [_corrected(*each) for each in zip(full, on_meta, on_cpu, strict=True)]
    if on_cpu is None:
        return None
    if not isinstance(full, Geometry) or on_meta is None or on_meta.shape != on_cpu.shape:
        raise LookupError("the miniatures disagree")
    order = dense_order(on_cpu.shape, on_cpu.strides)
    if order is None or any(
        small == 1 < size for small, size in zip(on_cpu.shape, full.shape, strict=True)
    ):
        raise LookupError("the miniature does not show the layout")
    strides = (
        full.strides
        if on_meta.strides == on_cpu.strides
        else dense_strides(full.shape, memory_order(on_cpu.strides))
    )
    return replace(full, dtype=on_cpu.dtype, strides=strides)


def _infer_large(trial: _Trial) -> Outcome | None:
    full = None if trial.may_overlap() else _or_none(trial.on_meta, False)
    if full is None:
        return None
    on_meta, on_cpu = _or_none(trial.on_meta, True), _or_none(trial.on_cpu, True)
    if on_meta is None and on_cpu is None:
        return full if trial.is_ordinary() else None
    if on_meta is None or on_cpu is None:
        return None
    try:
        return Outcome(
            _corrected(full.results, on_meta.results, on_cpu.results),
            _corrected(full.outs, on_meta.outs, on_cpu.outs),
        )
    except (LookupError, ValueError):
        return full if on_meta == on_cpu and trial.is_ordinary() else None


def infer(operator: Operator, values: Values, numbers: list[torch.Tensor]) -> Outcome:
    """Raises what the CPU would. Of tensors other than `numbers`, only the metadata is used."""
    trial = _Trial(operator, values, numbers)
    if operator.lowering is not None and operator.lowering.infer_on_meta:
        return trial.on_meta()
    outcome = None if trial.is_small() else _infer_large(trial)
    return outcome or trial.on_cpu()
