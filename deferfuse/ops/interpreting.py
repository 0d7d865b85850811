"""Runs a program's steps with ATen's CPU kernels, which need no compile."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import torch

from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.compat.torch_internals import Op, call_unobserved, schema_of, with_signs
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Constant, Number, Plan, Size, Step
from deferfuse.graph.program import Program
from deferfuse.graph.region import UNINITIALIZED, Node
from deferfuse.ops import schemas
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import OpSpec
from deferfuse.ops.tracing import has_flags

_NUMBER_TYPES: dict[str, Callable[[Any], Any]] = {"int": int, "SymInt": int, "float": float}
# A step has only the shapes of some arguments. Of those, ATen reads all but these.
_UNREAD = frozenset({"self", "bias"})
_is_runnable: dict[int, bool] = {}  # by template


class Refused(Exception):
    """ATen raised. The executable must run after all, and find any error in the usual way."""


@cache
def kinds_of(op: Op) -> dict[str, str]:
    return {each.name: schemas.type_name(each) for each in schema_of(op).arguments}


@cache
def _positional(op: Op, keywords: frozenset[str]) -> list[str]:
    names = (each.name for each in schema_of(op).arguments if not each.kwarg_only)
    return [name for name in names if name not in keywords and name not in schemas.PLUMBING]


def named_arguments(step: Step) -> dict[str, Any]:
    names = ["self"] if step.op is None else _positional(step.op, cast(OpSpec, step.rule).keywords)
    return dict(zip(names, step.arguments, strict=False)) | step.keywords


def _counts(step: Step) -> bool:
    """As `arange`, whose step lacks the end that ATen would need."""
    return callable(cast(OpSpec, step.rule).on_host) and not any(step.sources())


def _has_kernel(step: Step) -> bool:
    """An op with `checks` has a kernel that raises for what they refuse."""
    spec = cast(OpSpec, step.rule)
    if step.op is None or _counts(step):
        return True
    return (
        any(schemas.has_kernel(step.op, key) for key in ("CPU", *schemas.EXPLICIT_KEYS))
        and _UNREAD.issuperset(spec.shape_only)
        and ("require" not in spec.needs or spec.checks is not None)
    )


def is_interpreted(plan: Plan) -> bool:
    """Whether ATen may stand in for it. Draws must be the device's own."""
    if not client.planning_backend().interprets:
        return False
    if plan.template not in _is_runnable:
        is_plain = not (plan.random or plan.has_effect)
        _is_runnable[plan.template] = is_plain and all(map(_has_kernel, plan.steps))
    return _is_runnable[plan.template]


def _flat(array: np.ndarray) -> torch.Tensor:
    """The same memory, even if NumPy takes it to be read-only."""
    if not array.size:
        return torch.empty(0, dtype=TO_TORCH[array.dtype], device="cpu")
    memory = buffers.array_at(array, array.ctypes.data, ArrayType((array.nbytes,), np.dtype("u1")))
    return torch.from_numpy(memory).view(TO_TORCH[array.dtype])


def _results(returned: Any) -> Iterator[Any]:
    for result in returned if isinstance(returned, list | tuple) else (returned,):
        yield from result if isinstance(result, list | tuple) else (result,)


class _Run:
    """One node's storages, as contiguous tensors. It may write those that it `owns`."""

    def __init__(self, plan: Plan, words: Sequence[Any]) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.owns: set[int] = set()
        self._plan, self._words = plan, words

    def whole(self, storage: int) -> torch.Tensor:
        if storage not in self.tensors:
            kind = self._plan.storages[storage]
            self.tensors[storage] = torch.zeros(kind.size, dtype=TO_TORCH[kind.dtype], device="cpu")
            self.owns.add(storage)
        return self.tensors[storage]

    def _through(self, view: View) -> torch.Tensor:
        whole, dtype, slot = self.whole(view.storage), TO_TORCH[view.dtype], view.offset_slot
        if whole.dtype != dtype:
            data = whole.view(-1).view(torch.uint8)
            whole = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
        offset = view.offset if slot is None else self._words[self._plan.word_count + slot]
        tensor = whole.as_strided(view.shape, view.strides, offset)
        is_signed = view.conjugate or view.negative
        return with_signs(tensor, view.conjugate, view.negative) if is_signed else tensor

    def _argument(self, value: Any, kind: str) -> Any:
        match value:
            case View():
                return self._through(value)
            case list():
                return [self._argument(each, kind) for each in value]
            case Size():
                return value.value
            case Number(slots, dtype):
                parts = [self._words[slot] for slot in slots]
                with np.errstate(all="ignore"):
                    array = np.array(complex(*parts) if len(parts) > 1 else parts[0]).astype(dtype)
            case Constant(data, ArrayType(shape, dtype)):
                array = np.frombuffer(data, dtype).reshape(shape)
            case ArrayType(shape, dtype):
                return torch.empty(shape, dtype=TO_TORCH[dtype], device="cpu")
            case _:
                return TO_TORCH[value] if isinstance(value, np.dtype) else value
        if kind == "Tensor":
            return _flat(array).view(array.shape)
        return _NUMBER_TYPES[kind](array) if kind in _NUMBER_TYPES else array.item()

    def _own(self, storage: int) -> None:
        if storage in self.tensors and storage not in self.owns:
            self.tensors[storage] = self.tensors[storage].clone()
            self.owns.add(storage)

    def _write(self, view: View, result: torch.Tensor) -> None:
        base = self._plan.storages[view.storage]
        if result.shape != view.shape:
            fits = result.numel() == view.type.size
            result = result.reshape(view.shape) if fits else result.expand(view.shape)
        is_alike = result.dtype == TO_TORCH[view.dtype] and result.stride() == view.strides
        is_signed = view.conjugate or view.negative or result.is_conj() or result.is_neg()
        if is_alike and not (is_signed or result.storage_offset()) and view.covers(base):
            self.tensors[view.storage] = result.as_strided((result.numel(),), (1,))
            self.owns.add(view.storage)
        else:
            self._own(view.storage)
            self._through(view).copy_(result)

    def run(self, step: Step) -> None:
        spec, views = cast(OpSpec, step.rule), [*filter(None, step.destinations)]
        if step.op is None or (spec.only_copies and spec.fuses):
            sources = [
                each for each in step.arguments if isinstance(each, View | Number | Constant)
            ]
            results = [self._argument(each, "Tensor").clone() for each in sources]
            results.append(torch.zeros((), device="cpu"))
        else:
            for view in views if spec.mutates or schema_of(step.op).is_mutable else ():
                self._own(view.storage)
            kinds, given = kinds_of(step.op), named_arguments(step)
            named = {
                name: self._argument(given[name], kinds[name]) for name in given.keys() & kinds
            }
            # A norm's `dtype` is that of its operand, which is not its result's if it is complex.
            if "dtype" in kinds and not any(each.dtype.kind == "c" for each in step.sources()):
                named.setdefault("dtype", TO_TORCH[views[0].dtype])
            if "out" in kinds and "out" not in named:
                named["out"] = self._argument(views[0].type, "Tensor")
            if _counts(step):
                results = [_flat(cast(Any, spec.on_host)(named | {"result": views[0].type}))]
            else:
                results = [*_results(step.op(**named))]
        for destination, result in zip(step.destinations, results, strict=False):
            if destination is not None and result is not None and 0 not in destination.shape:
                self._write(destination, result)


class Interpreter:
    """Stands in for an executable, where buffers are the host's memory. Offsets must be inputs."""

    has_run, working_bytes = True, 0

    def __init__(self, program: Program) -> None:
        self._program = program
        self.needs = sum(each.nbytes for each in program.outputs.values())
        readers = {operand: node for node in program.nodes for operand in node.operands}
        self._last_readers = readers | dict.fromkeys(program.outputs)
        self._positions = [[word.position for word in program.words_of(n)] for n in program.nodes]

    def _run(self, node: Node, values: dict[int, torch.Tensor], words: list[Any]) -> None:
        plan, run = node.plan, _Run(node.plan, words)
        for storage, operand in zip(plan.reads, node.operands, strict=True):
            if operand != UNINITIALIZED:
                run.tensors[storage] = values[operand]
        for storage, operand in zip(plan.reads, node.operands, strict=True):
            if operand >= 0 and self._last_readers[operand] is node:
                values.pop(operand, None)
                run.owns.update([storage] * (node.operands.count(operand) == 1))
        try:
            for step in plan.steps:
                run.run(step)
        except Exception as error:
            _is_runnable[plan.template] = False
            raise Refused(plan.name) from error
        for value, storage in zip(node.values, plan.results, strict=True):
            if value in self._last_readers:
                values[value] = run.whole(storage)

    def _outputs(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        program, arrays = self._program, map(buffers.download, arguments)
        values = dict(zip(program.inputs, map(_flat, arrays), strict=False))
        words = {
            word.position: number
            for members, vector in zip(program.vectors.values(), arrays, strict=True)
            for word, number in zip(members, vector.tolist(), strict=True)
        }
        for node, positions in zip(program.nodes, self._positions, strict=True):
            self._run(node, values, [*map(words.__getitem__, positions)])
        results = [
            buffers.array_at(values[value], values[value].data_ptr(), kind)
            for value, kind in program.outputs.items()
        ]
        return [*map(buffers.upload, results + [np.zeros(1, bool)] * has_flags(program))]

    def launch(self, arguments: Sequence[Buffer], ids: Any, table: dict[int, Buffer]) -> None:
        table.update(zip(ids, call_unobserved(self._outputs, arguments)))  # noqa: B905
