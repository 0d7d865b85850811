"""Runs a program's steps with ATen's CPU kernels, which need no compile."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch

from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.compat.torch_internals import Op, call_unobserved, schema_of, with_signs
from deferfuse.graph.arrays import ArrayType, Sizes, View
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
    """One node's storages, each a tensor that lies on it. It may write those that it `owns`."""

    __slots__ = ("numbers", "owns", "plan", "tensors", "words")

    def __init__(self, plan: Plan, words: Sequence[Any]) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.owns: set[int] = set()
        self.plan, self.numbers, self.words = plan, plan.numbers, words

    def flat(self, storage: int) -> torch.Tensor:
        if (tensor := self.tensors.get(storage)) is None:
            kind = self.plan.storages[storage]
            tensor = torch.zeros(kind.size, dtype=TO_TORCH[kind.dtype], device="cpu")
            self.tensors[storage] = tensor
            self.owns.add(storage)
        return tensor.as_strided((tensor.numel(),), (1,))

    def own(self, storage: int) -> None:
        if storage in self.tensors and storage not in self.owns:
            self.tensors[storage] = self.flat(storage).clone()
            self.owns.add(storage)


def _span(places: Sizes) -> slice:
    return slice(places[0], places[-1] + 1) if places else slice(0)


class _Access:
    """A view whose sizes, strides and offset are places among a plan's numbers."""

    def __init__(self, view: View, plan: Plan) -> None:
        self.storage, self.dtype, self._view = view.storage, TO_TORCH[view.dtype], view
        self.shape, self._strides = _span(view.shape), _span(view.strides)
        self._base = plan.storages[view.storage]
        self._base_shape = _span(self._base.shape)
        self._word = None if view.offset_slot is None else plan.word_count + view.offset_slot
        self._is_signed = view.conjugate or view.negative

    def read(self, run: _Run) -> torch.Tensor:
        whole, numbers, dtype = run.tensors.get(self.storage), run.numbers, self.dtype
        if whole is None or whole.dtype is not dtype:
            data = run.flat(self.storage).view(torch.uint8)
            whole = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
        offset = numbers[self._view.offset] if self._word is None else run.words[self._word]
        tensor = whole.as_strided(numbers[self.shape], numbers[self._strides], offset)
        if self._is_signed:
            return with_signs(tensor, self._view.conjugate, self._view.negative)
        return tensor

    def write(self, run: _Run, result: torch.Tensor) -> None:
        numbers = run.numbers
        if not (size := math.prod(shape := numbers[self.shape])):
            return
        if result.shape != shape:
            result = result.reshape(shape) if result.numel() == size else result.expand(shape)
        # No view that is written overlaps itself, so one with all the bytes covers its storage.
        stored = math.prod(numbers[self._base_shape]) * self._base.dtype.itemsize
        is_alike = result.dtype is self.dtype and result.stride() == numbers[self._strides]
        is_odd = self._is_signed or result.is_conj() or result.is_neg() or result.storage_offset()
        if is_alike and not is_odd and size * self.dtype.itemsize == stored:
            run.tensors[self.storage] = result
            run.owns.add(self.storage)
        else:
            run.own(self.storage)
            self.read(run).copy_(result)


def _as_argument(array: np.ndarray, kind: str) -> Any:
    if kind == "Tensor":
        return _flat(array).view(array.shape)
    return _NUMBER_TYPES[kind](array) if kind in _NUMBER_TYPES else array.item()


def _number(number: Number, kind: str, run: _Run) -> Any:
    parts = [run.words[slot] for slot in number.slots]
    with np.errstate(all="ignore"):
        array = np.array(complex(*parts) if len(parts) > 1 else parts[0]).astype(number.dtype)
    return _as_argument(array, kind)


def _reader(value: Any, kind: str, plan: Plan) -> Callable[[_Run], Any]:
    match value:
        case View():
            return _Access(value, plan).read
        case list():
            readers = [_reader(each, kind, plan) for each in value]
            return lambda run: [read(run) for read in readers]
        case Size(place):
            return lambda run: run.numbers[place]
        case Number():
            return partial(_number, value, kind)
        case ArrayType(places, dtype):
            shape = _span(places)
            return lambda run: torch.empty(run.numbers[shape], dtype=TO_TORCH[dtype], device="cpu")
        case Constant(data, ArrayType(sizes, dtype)):
            value = _as_argument(np.frombuffer(data, dtype).reshape(sizes), kind)
        case np.dtype():
            value = TO_TORCH[value]
    return lambda run: value


class _Call:
    """A step, ready to run at any sizes. It is of a plan whose numbers are their own places."""

    def __init__(self, step: Step, plan: Plan, index: int) -> None:
        spec, first = cast(OpSpec, step.rule), next(filter(None, step.destinations))
        self._destinations = [_Access(view, plan) if view else None for view in step.destinations]
        self._op, self._index, self._mutated = step.op, index, []
        if step.op is None or (spec.only_copies and spec.fuses):
            sources = [
                each for each in step.arguments if isinstance(each, View | Number | Constant)
            ]
            self._sources, self._results = _reader(sources, "Tensor", plan), self._copies
            return
        if spec.mutates or schema_of(step.op).is_mutable:
            self._mutated = [view.storage for view in step.destinations if view]
        kinds, given = kinds_of(step.op), named_arguments(step)
        # A norm's `dtype` is that of its operand, which is not its result's if it is complex.
        if not any(each.dtype.kind == "c" for each in step.sources()):
            given.setdefault("dtype", first.dtype)
        given.setdefault("out", first.type)
        self._readers = [
            (name, _reader(given[name], kinds[name], plan)) for name in given.keys() & kinds
        ]
        self._results = self._counted if _counts(step) else self._of_kernel

    def _copies(self, run: _Run) -> list[torch.Tensor]:
        return [each.clone() for each in self._sources(run)] or [torch.zeros((), device="cpu")]

    def _counted(self, run: _Run) -> list[torch.Tensor]:
        step, named = run.plan.steps[self._index], {name: read(run) for name, read in self._readers}
        result = cast(View, step.destinations[0]).type
        return [_flat(cast(Any, step.rule).on_host(named | {"result": result}))]

    def _of_kernel(self, run: _Run) -> list[torch.Tensor]:
        returned = self._op(**{name: read(run) for name, read in self._readers})
        return [returned] if type(returned) is torch.Tensor else [*_results(returned)]

    def run(self, run: _Run) -> None:
        for storage in self._mutated:
            run.own(storage)
        for destination, result in zip(self._destinations, self._results(run)):  # noqa: B905
            if destination is not None and result is not None:
                destination.write(run, result)


_calls: RecentlyUsed[int, list[_Call]] = RecentlyUsed(2**13)  # by pattern


def _calls_of(plan: Plan) -> list[_Call]:
    if (calls := _calls.get(plan.pattern)) is None:
        general = plan.resized(range(len(plan.numbers)), 0, "")
        calls = [_Call(step, general, index) for index, step in enumerate(general.steps)]
        _calls.put(plan.pattern, calls, len(calls))
    return calls


class Interpreter:
    """Stands in for an executable, where buffers are the host's memory. Offsets must be inputs."""

    has_run, working_bytes = True, 0

    def __init__(self, program: Program) -> None:
        self._program = program
        self.needs = sum(each.nbytes for each in program.outputs.values())
        readers = {operand: node for node in program.nodes for operand in node.operands}
        self._last_readers = readers | dict.fromkeys(program.outputs)

    def _run(self, node: Node, values: dict[int, torch.Tensor], words: list[Any]) -> None:
        plan, offsets = node.plan, self._program.word_count + node.first_offset
        own = words[node.first_word : node.first_word + plan.word_count]
        run = _Run(plan, own + words[offsets : offsets + plan.offset_count])
        for storage, operand in zip(plan.reads, node.operands):  # noqa: B905
            if operand != UNINITIALIZED:
                run.tensors[storage] = values[operand]
        for storage, operand in zip(plan.reads, node.operands):  # noqa: B905
            if operand >= 0 and self._last_readers[operand] is node:
                values.pop(operand, None)
                if node.operands.count(operand) == 1:
                    run.owns.add(storage)
        try:
            for call in _calls_of(plan):
                call.run(run)
        except Exception as error:
            _is_runnable[plan.template] = False
            raise Refused(plan.name) from error
        for value, storage in enumerate(plan.results, node.first_value):
            if value in self._last_readers:
                values[value] = (
                    run.tensors[storage] if storage in run.tensors else run.flat(storage)
                )

    def _outputs(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        program, arrays = self._program, map(buffers.download, arguments)
        values = dict(zip(program.inputs, map(_flat, arrays), strict=False))
        words: list[Any] = [None] * (program.word_count + len(program.offsets))
        for members, vector in zip(program.vectors.values(), arrays, strict=True):
            for word, number in zip(members, vector.tolist(), strict=True):
                words[word.position] = number
        for node in program.nodes:
            self._run(node, values, words)
        results = [
            buffers.array_at(values[value], values[value].data_ptr(), kind)
            for value, kind in program.outputs.items()
        ]
        return [*map(buffers.upload, results + [np.zeros(1, bool)] * has_flags(program))]

    def launch(self, arguments: Sequence[Buffer], ids: Any, table: dict[int, Buffer]) -> None:
        table.update(zip(ids, call_unobserved(self._outputs, arguments)))  # noqa: B905
