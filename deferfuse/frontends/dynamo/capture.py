"""Records a compiled graph's ops as the device would, with the same plans, on a scratch tape.

Its tensors are real `tpu` tensors whose storages never get a value. Nothing is launched or written.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

import torch

from deferfuse.compat.torch_internals import Key, Op, schema_of, storage_id
from deferfuse.frontends.device import frontend, storages
from deferfuse.frontends.device.tape import DEVICE, check_bounds
from deferfuse.frontends.dynamo.nodes import is_on_device, only_calls_ops
from deferfuse.graph.arrays import ArrayType, dense_order
from deferfuse.graph.plan import Plan, SlotKind
from deferfuse.graph.region import UNINITIALIZED, Node
from deferfuse.ops import schemas
from deferfuse.ops.assertions import ASSERTION, PROVIDED
from deferfuse.ops.dtypes import TO_TORCH, array_type
from deferfuse.ops.registry import aten
from deferfuse.record import native
from deferfuse.record.call import Call
from deferfuse.record.frontend import Answer, Frontend
from deferfuse.record.operators import Operator, Values, operator_of, tensors_in
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder

# Where each call of the bundle has a number: the argument, and the position in that list.
Source = tuple[int, int]
# The numbers of one op that change between calls, by their place among its own arguments.
Numbers = Mapping[tuple[int, int], Source]
# The kinds of slot that csrc/plan.h has for bundles: a word that is given, and a draw's words.
_FIXED, _DRAW = 4, 5
NO_TENSOR = -1


@cache
def _composite_key(op: Op) -> Key | None:
    """The kernel that the device runs for the op, if that is one that calls other ops."""
    if not only_calls_ops(op) or schemas.has_kernel(op, "PrivateUse1"):
        return None
    keys = (*schemas.EXPLICIT_KEYS[::-1], "CompositeImplicitAutograd")
    found = (getattr(Key, key) for key in keys if schemas.has_kernel(op, key))
    return next(found, None)


def takes_numbers(target: Any) -> bool:
    """Whether a call's numbers go straight to a plan, rather than through code that hides them."""
    if not isinstance(target, Op):
        return False
    operator = operator_of(target)
    return operator.lowering is not None and not operator.rewrite and not _composite_key(target)


class Capture(Frontend):
    tape: Any

    def __init__(
        self, tensors: Sequence[torch.Tensor], host_tensors: Sequence[torch.Tensor], argument: int
    ) -> None:
        """`host_tensors` are 0-dim, and are the list at `argument` in each call of the bundle."""
        super().__init__(native.shim.ScratchTape())
        self.inputs: list[torch.Tensor] = []
        self.host_tensors = [each.clone() for each in host_tensors]
        self._sources = {id(each): (argument, at) for at, each in enumerate(self.host_tensors)}
        # A tensor of each input storage. On the tape, its value's id is its position plus one.
        self.operands: list[torch.Tensor] = []
        self._storages: set[int] = set()
        # The views whose offsets move with an input's. Holding them keeps their ids from reuse.
        self._anchors: dict[int, tuple[int, torch.Tensor]] = {}
        for tensor in tensors:
            self.add_input(tensor)
        self.nodes: list[Node] = []
        self.slots: list[tuple[int, int, int]] = []
        self.offsets: list[tuple[int, int]] = []
        self.draws = 0
        self.assertions: list[torch.Tensor] = []
        # Of the op that is being recorded: the user's line, and the seed words if it is repeated.
        self.line: str | None = None
        self.seed: list[Source] | None = None
        self._accepted: tuple[Call, CallPlan] | None = None

    def add_input(self, tensor: torch.Tensor) -> None:
        # Two arguments that are one object now may be two in a later call.
        self.inputs.append(tensor := tensor.detach())
        if storage_id(tensor) not in self._storages:
            self._storages.add(storage_id(tensor))
            self.operands.append(tensor)
            self.tape.add(tensor, len(self.operands))
        check_bounds(tensor)
        if not self._covers(tensor):
            self._anchors[id(tensor)] = len(self.inputs) - 1, tensor

    @property
    def reads(self) -> list[int]:
        """The operands whose values are used, in the order of first use."""
        return [identity - 1 for identity in self.tape.inputs]

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        return array_type(*self.tape.inspect(tensor)[0])

    def value_of(self, tensor: torch.Tensor) -> int:
        """Its number among the bundle's values, or UNINITIALIZED if no op here has written it."""
        return int(self.tape.inspect(tensor)[2])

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

    def recording(self) -> Recorder:
        return Recorder(self._record_inner)

    def _record_inner(self, operator: Operator, values: Values) -> Any:
        if operator.op is aten.as_strided.default and id(values[0]) in self._anchors:
            # Its kernel has read that offset, and may use it for anything.
            raise Unplannable("it depends on where in its storage an input lies")
        return self._dispatch(operator, values, {})

    def call(
        self,
        op: Op,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        numbers: Numbers | None = None,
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
        if len(layouts) > 1 or not self._covers(target) or self.value_of(source) == UNINITIALIZED:
            return False
        self.tape.share(target, source)
        return True

    def _within(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self.recording():
            return function(*arguments, **keywords)

    def _dispatch(self, operator: Operator, values: Values, numbers: Numbers) -> Any:
        """What the dispatcher would do before the op reached a tape."""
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
            key = Key.CompositeExplicitAutograd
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
        positional, keywords = operator.split(values)
        schema = schema_of(operator.op)
        result, entry, words = self.tape.record(
            schema.name, schema.overload_name, *positional, **keywords
        )
        self._note(entry[1:], words, numbers)
        return result

    def intercept(self, operator: Operator, values: Values) -> Answer | None:
        frontend.check_devices(operator, values)
        return None

    def accept(self, call: Call, made: CallPlan) -> Answer:
        self._accepted = call, made
        return super().accept(call, made)

    def refuse(self, operator: Operator, values: Values, reason: str) -> Answer:
        raise Unplannable(reason)

    def _rearrange(self, operator: Operator, values: Values, tensors: list[torch.Tensor]) -> Any:
        """Run an op that makes or views tensors without computing anything."""
        if operator.written and any(values[0] is each for each in self.inputs):
            raise Unplannable("it changes an input's sizes")
        result = operator.call(values)
        for tensor in tensors_in(result):
            viewed = [each for each in tensors if storage_id(each) == storage_id(tensor)]
            if not viewed:
                if is_on_device(tensor):
                    self.tape.add(tensor, 0)
            elif id(viewed[0]) in self._anchors:
                if tensor.itemsize != viewed[0].itemsize:
                    raise Unplannable("it views a part of an input as another dtype")
                self._anchors[id(tensor)] = self._anchors[id(viewed[0])][0], tensor
        return result

    def _resize(self, tensor: torch.Tensor, resize: Callable[[], Any]) -> None:
        _, value, pending = self.tape.inspect(tensor)
        if value or pending != UNINITIALIZED:
            raise Unplannable("it resizes a tensor that has values")
        resize()
        self.tape.add(tensor, 0)

    def resize(self, tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
        self._resize(tensor, partial(storages.resize_strided, tensor, sizes, strides))

    def _note(self, operands: list[int], words: list[int], numbers: Numbers) -> None:
        """Note where each call of the bundle finds the words and offsets of the last op."""
        assert self._accepted is not None
        (call, made), self._accepted = self._accepted, None
        if made.plan.has_effect:
            raise Unplannable("it has a side effect")
        if numbers and not made.repeatable:
            raise Unplannable("its plan holds a number that changes")
        for slot, word in zip(made.plan.slots, words, strict=False):
            value = call.values[slot.argument]
            value = value if slot.item < 0 else value[slot.item]
            source = numbers.get((slot.argument, slot.item)) or self._sources.get(id(value))
            self.slots.append((0, word, _FIXED) if source is None else (*source, slot.kind))
        if made.plan.random:
            self._note_draw()
        tensors = call.tensors()
        self.offsets += [self.offset_of(tensors[index]) for index in made.offsets]
        # The plan is shared with every call of its signature, and the line is this node's.
        plan: Plan = copy(made.plan)
        plan.line = self.line or plan.line
        start = self.nodes[-1].end if self.nodes else (0, 0, 0, 0)
        self.nodes.append(Node(plan, tuple(operands), *start))

    def _note_draw(self) -> None:
        if self.seed is None:
            self.slots.append((0, 0, _DRAW))
            self.draws += 1
        elif self.seed:
            self.slots += [(*source, SlotKind.INTEGER) for source in self.seed]
            self.seed = []
        else:
            raise Unplannable("it is recomputed, and draws more than once")

    def duplicate(self, tensor: torch.Tensor) -> None:
        """Give the storage an equal value of its own, which fails if an assertion does."""
        base = self.base_of(tensor)
        whole = torch.empty(base.shape, dtype=TO_TORCH[base.dtype], device=DEVICE)
        self.tape.add(whole, 0)
        self.tape.share(whole, tensor)
        self.tape.share(tensor, self.call(PROVIDED, [whole, self.assertions], {}))
