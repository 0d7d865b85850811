"""Records ops as the device would, with the same plans, but on a tape of its own.

Its tensors are real `tpu` tensors whose storages never get a value. Nothing is launched or written.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deferfuse.frontends.device import frontend, storages, transfers
from deferfuse.frontends.device.transfers import DEVICE
from deferfuse.frontends.dynamo.nodes import is_on_device, only_calls_ops
from deferfuse.graph.arrays import ArrayType, dense_order
from deferfuse.graph.plan import Slot, SlotKind
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Node
from deferfuse.ops import schemas
from deferfuse.ops.assertions import ASSERTION, PROVIDED
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import aten
from deferfuse.ops.schemas import Op
from deferfuse.record.operators import Operator, Values, operator_of, tensors_in
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder
from deferfuse.record.signature import Call, storage_id

# Where each call of the bundle has a number: the argument, and the position in that list.
Source = tuple[int, int]
# The kinds of slot that csrc/repeat.h has for bundles: a word that is given, and a draw's words.
_FIXED, _DRAW = 4, 5
NO_TENSOR = -1


@dataclass
class Cell:
    """A storage. The bundle's inputs have `operand`, and no value until they are used."""

    base: ArrayType
    value: int | None = UNINITIALIZED
    operand: int | None = None


@cache
def _composite_key(op: Op) -> torch._C.DispatchKey | None:
    """The kernel that the device runs for the op, if that is one that calls other ops."""
    if not only_calls_ops(op) or schemas.has_kernel(op, "PrivateUse1"):
        return None
    keys = (*schemas.EXPLICIT_KEYS[::-1], "CompositeImplicitAutograd")
    found = (getattr(torch._C.DispatchKey, key) for key in keys if schemas.has_kernel(op, key))
    return next(found, None)


def takes_numbers(target: Any) -> bool:
    """Whether a call's numbers go straight to a plan, rather than through code that hides them."""
    if not isinstance(target, Op):
        return False
    operator = operator_of(target)
    return operator.lowering is not None and not operator.rewrite and not _composite_key(target)


def _word(slot: Slot, values: Values) -> int:
    number = values[slot.argument] if slot.item < 0 else values[slot.argument][slot.item]
    number = number.item() if isinstance(number, torch.Tensor) else number
    if slot.kind is SlotKind.INTEGER:
        return (int(number) + 2**63) % 2**64 - 2**63
    part = number.imag if slot.kind is SlotKind.IMAGINARY else number.real
    return int(struct.unpack("q", struct.pack("d", part))[0])


class Capture(TorchDispatchMode):
    def __init__(
        self, tensors: Sequence[torch.Tensor], host_tensors: Sequence[torch.Tensor], argument: int
    ) -> None:
        """`host_tensors` are 0-dim, and are the list at `argument` in each call of the bundle."""
        super().__init__()
        # Two arguments that are one object now may be two in a later call.
        self.inputs = [each.detach() for each in tensors]
        self.host_tensors = [each.clone() for each in host_tensors]
        self._sources = {id(each): (argument, at) for at, each in enumerate(self.host_tensors)}
        self._cells: dict[int, Cell] = {}
        self.operands: list[torch.Tensor] = []  # a tensor of each input storage
        # The views whose offsets move with an input's. Holding them keeps their ids from reuse.
        self._anchors: dict[int, tuple[int, torch.Tensor]] = {}
        for index, tensor in enumerate(self.inputs):
            transfers.check_bounds(tensor)
            if storage_id(tensor) not in self._cells:
                cell = Cell(transfers.base_of(tensor), None, len(self.operands))
                self._cells[storage_id(tensor)] = cell
                self.operands.append(tensor)
            if not self._covers(tensor):
                self._anchors[id(tensor)] = index, tensor
        self.nodes: list[Node] = []
        self.reads: list[int] = []
        self.slots: list[tuple[int, int, int]] = []
        self.offsets: list[tuple[int, int]] = []
        self.draws = 0
        self.assertions: list[torch.Tensor] = []
        # Of the op that is being recorded: the user's line, and the seed words if it is repeated.
        self.line: str | None = None
        self.seed: list[Source] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def holds(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu

    def cell(self, tensor: torch.Tensor) -> Cell:
        if storage_id(tensor) not in self._cells:
            raise Unplannable("it uses a tensor that is no argument of the graph")
        return self._cells[storage_id(tensor)]

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        return self.cell(tensor).base

    def _covers(self, tensor: torch.Tensor) -> bool:
        is_dense = dense_order(tensor.shape, tensor.stride()) is not None
        return is_dense and tensor.nbytes == self.base_of(tensor).nbytes

    def offset_of(self, tensor: torch.Tensor) -> tuple[int, int]:
        """The input whose storage offset the tensor's counts from, and the difference."""
        index, _ = self._anchors.get(id(tensor), (NO_TENSOR, None))
        start = 0 if index == NO_TENSOR else self.inputs[index].storage_offset()
        return index, int(tensor.storage_offset() - start)

    def offsets_of(self, node: Node) -> list[int]:
        """The node's offsets in this call."""
        return [
            shift + (0 if index == NO_TENSOR else int(self.inputs[index].storage_offset()))
            for index, shift in map(self.offsets.__getitem__, node.offset_slots)
        ]

    def read(self, cell: Cell) -> int:
        if cell.value is None:
            assert cell.operand is not None
            cell.value = FIRST_INPUT - len(self.reads)
            self.reads.append(cell.operand)
        return cell.value

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        values = operator.bind(args, kwargs or {})
        if func is aten.as_strided.default and id(values[0]) in self._anchors:
            # Its kernel has read that offset, and may use it for anything.
            raise Unplannable("it depends on where in its storage an input lies")
        return self._dispatch(operator, values, {})

    def call(
        self,
        op: Op,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        numbers: Mapping[tuple[int, int], Source] | None = None,
    ) -> Any:
        """Record a node of the graph. `numbers` says which of its numbers change between calls."""
        operator = operator_of(op)
        values = operator.bind(arguments, keywords)
        values = [list(each) if isinstance(each, list | tuple) else each for each in values]
        if op is aten.copy_.default and self._take_over(*values[:2]):
            return values[0]
        if op.overloadpacket is aten._assert_async and values[0].numel() == 1:
            message = values[1] if len(values) > 1 else "the condition is false"
            return self.assertions.append(self.call(ASSERTION, [values[0], message], {}))
        result = self._dispatch(operator, values, numbers or {})
        if op is aten.as_strided.default and values[3] is not None:
            self._anchors.pop(id(result), None)  # it was given an absolute offset
        return result

    def _take_over(self, target: torch.Tensor, source: Any) -> bool:
        """A functional graph ends by copying into its inputs. They can have the value itself."""
        if not isinstance(source, torch.Tensor) or source.is_cpu or target.is_cpu:
            return False
        layouts = {
            (
                self.base_of(each),
                each.dtype,
                each.shape,
                each.stride(),
                each.is_conj(),
                each.is_neg(),
            )
            for each in (target, source)
        }
        value = self.cell(source).value
        if len(layouts) > 1 or not self._covers(target) or value is None or value < 0:
            return False
        self.cell(target).value = value
        return True

    def _within(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self:
            return function(*arguments, **keywords)

    def _dispatch(
        self, operator: Operator, values: Values, numbers: Mapping[tuple[int, int], Source]
    ) -> Any:
        """The way that the dispatcher and `frontend.record` take together."""
        tensors = list(tensors_in(values))
        requested = operator.named(values).get("device")
        if not any(map(is_on_device, tensors)) and (requested is None or requested.type == "cpu"):
            if operator.random or any(id(each) in self._sources for each in tensors):
                raise Unplannable("it computes on the host")
            return operator.call(values)
        if operator.metadata_only and operator.lowering is None:
            return self._rearrange(operator, values, tensors)
        if operator.op is aten.resize_.default:
            self._resize(values[0], partial(operator.call, values))
            return values[0]
        copies = operator.op is aten.copy_.default and [*map(is_on_device, tensors)] == [True] * 2
        if operator.resizes or (operator.op in frontend.DIRECT and not copies):
            raise Unplannable("it moves data to or from the host, or between storages")
        key = _composite_key(operator.op)
        if key is None and frontend.has_host_elements(operator, values):
            key = torch._C.DispatchKey.CompositeExplicitAutograd
        if key is not None:
            if numbers:
                raise Unplannable("it hides a number that changes")
            return self._within(operator.call_kernel, key, values)
        if operator.rewrite is not None:
            positional, keywords = operator.split(values)
            result = self._within(operator.rewrite, *positional, **keywords)
            if result is not NotImplemented:
                if any(id(each) in self._sources for each in tensors):
                    raise Unplannable("it may have read a CPU tensor")
                return result
        if any(isinstance(each, torch.Generator) for each in values):
            raise Unplannable("it has a generator of its own")
        frontend.check_devices(operator, values)
        call, made = Recorder.plan(operator, values, self, self._resize_out)
        if made.plan.has_effect:
            raise Unplannable("it has a side effect")
        if numbers and not made.repeatable:
            raise Unplannable("its plan holds a number that changes")
        return self._append(call, made, numbers)

    def _rearrange(self, operator: Operator, values: Values, tensors: list[torch.Tensor]) -> Any:
        """Run an op that makes or views tensors without computing anything."""
        if operator.written and any(values[0] is each for each in self.inputs):
            raise Unplannable("it changes an input's sizes")
        result = operator.call(values)
        for tensor in tensors_in(result):
            viewed = [each for each in tensors if storage_id(each) == storage_id(tensor)]
            if not viewed:
                if is_on_device(tensor):
                    self._cells[storage_id(tensor)] = Cell(transfers.base_of(tensor))
            elif id(viewed[0]) in self._anchors:
                if tensor.itemsize != viewed[0].itemsize:
                    raise Unplannable("it views a part of an input as another dtype")
                self._anchors[id(tensor)] = self._anchors[id(viewed[0])][0], tensor
        return result

    def _resize(self, tensor: torch.Tensor, resize: Callable[[], Any]) -> None:
        cell = self.cell(tensor)
        if cell.value != UNINITIALIZED:
            raise Unplannable("it resizes a tensor that has values")
        resize()
        cell.base = transfers.base_of(tensor)

    def _resize_out(self, tensor: torch.Tensor, *layout: Sequence[int]) -> None:
        self._resize(tensor, partial(storages.resize_strided, tensor, *layout))

    def _add_words(
        self, call: Call, made: CallPlan, numbers: Mapping[tuple[int, int], Source]
    ) -> None:
        for slot in made.plan.slots:
            value = call.values[slot.argument]
            value = value if slot.item < 0 else value[slot.item]
            source = numbers.get((slot.argument, slot.item)) or self._sources.get(id(value))
            if source is None:
                self.slots.append((0, _word(slot, call.values), _FIXED))
            else:
                self.slots.append((*source, slot.kind))
        if not made.plan.random:
            return
        if self.seed is None:
            self.slots.append((0, 0, _DRAW))
            self.draws += 1
        elif self.seed:
            self.slots += [(*source, SlotKind.INTEGER) for source in self.seed]
            self.seed = []
        else:
            raise Unplannable("it is recomputed, and draws more than once")

    def _append(self, call: Call, made: CallPlan, numbers: Mapping[tuple[int, int], Source]) -> Any:
        # The plan is shared with every call of its signature, and the line is this node's.
        plan = copy(made.plan)
        plan.line = self.line or plan.line
        self._add_words(call, made, numbers)
        self.offsets += [self.offset_of(call.tensors[index]) for index in made.offsets]
        cells = [self.cell(tensor) for tensor in call.operands]
        start = self.nodes[-1].end if self.nodes else (0, 0, 0, 0)
        node = Node(plan, tuple(self.read(cells[index]) for index in plan.reads), *start)
        self.nodes.append(node)
        fresh = [
            torch.empty_strided(view.shape, view.strides, dtype=TO_TORCH[view.dtype], device=DEVICE)
            for view in made.fresh
        ]
        self._cells.update((storage_id(each), Cell(transfers.base_of(each))) for each in fresh)
        written = [*(cells[index] for index in plan.writes), *map(self.cell, fresh)]
        for cell, value, base in zip(written, node.values, plan.result_types, strict=True):
            cell.value, cell.base = value, base
        return made.results(call, fresh)

    def duplicate(self, cell: Cell) -> None:
        """Give the storage an equal value of its own, which fails if an assertion does."""
        dtype = TO_TORCH[cell.base.dtype]
        whole = torch.empty(cell.base.shape, dtype=dtype, device=DEVICE)
        self._cells[storage_id(whole)] = Cell(cell.base, cell.value)
        cell.value = self.cell(self.call(PROVIDED, [whole, self.assertions], {})).value
