"""A plan's steps in the form that the host runs them in, with ATen's CPU kernels."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Constant, Number, Plan, Size, SlotKind, Step
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.interpreting import kinds_of, named_arguments
from deferfuse.ops.ranges import Operand, Range, any_of
from deferfuse.ops.registry import OpSpec
from deferfuse.record.knowledge.facts import MOST_ELEMENTS, Access
from deferfuse.record.knowledge.tracking import only_copies, runs_on_host

Call = dict[str, Any]


class GivenNumber(NamedTuple):
    """A number that each call brings, as one of its words."""

    word: int
    kind: SlotKind
    dtype: np.dtype

    def among(self, words: Sequence[int]) -> np.ndarray | Range:
        word, dtype = words[self.word], self.dtype
        if self.kind is SlotKind.INTEGER:
            return np.array(word).astype(dtype)
        if self.kind is not SlotKind.FLOAT or dtype.kind not in "biuf":
            return any_of(dtype)
        with np.errstate(all="ignore"):
            return np.array(struct.unpack("d", struct.pack("q", word))[0]).astype(dtype)


def _for_aten(value: Any, is_tensor: bool) -> Any:
    """Unknown elements, which only a call that is about to fail can have, are made up."""
    if type(value) is Operand:
        if (data := value.data) is not None:
            return torch.from_numpy(data) if is_tensor else data.item()
        element = torch.full((), value.bad_element, dtype=TO_TORCH[value.dtype], device="cpu")
        return element.expand(value.shape) if is_tensor else element.item()
    if type(value) is list:
        return [_for_aten(each, is_tensor) for each in value]
    if type(value) is ArrayType:
        return torch.empty(value.shape, dtype=TO_TORCH[value.dtype], device="cpu")
    return TO_TORCH[value] if isinstance(value, np.dtype) else value


class HostStep:
    """All that is the same in each call, since the host goes over some steps for every batch."""

    def __init__(self, plan: Plan, step: Step) -> None:
        self.spec, self.promotion = cast(OpSpec, step.rule), step.promotion
        self._plan, self._op = plan, step.op
        self.sources: list[Access] = []
        self.destinations = [self._access(view) for view in step.destinations if view is not None]
        result = self.destinations[0].view
        # Its arguments by name: those that are the same in each call, and the others.
        self.fixed: Call = {"result": result.type}
        self.given: Call = {}
        for name, value in named_arguments(step).items():
            items = value if isinstance(value, list) else [value]
            varies = any(isinstance(each, View | Number | Constant) for each in items)
            (self.given if varies else self.fixed)[name] = self._convert(value)
        self.only_copies, self.is_checked = only_copies(step), "require" in self.spec.needs
        self.runs_on_host = runs_on_host(step) and result.type.size <= MOST_ELEMENTS
        views = [each.view for each in (*self.sources, *self.destinations)]
        self.is_exact = all(view.dtype.kind != "f" for view in views)
        # An op that takes indices reads only what they name.
        self.cost = sum(view.type.size for view in ([result] if self.is_checked else views))

    def _access(self, view: View) -> Access:
        return Access.of(self._plan.storages[view.storage], view)

    def _convert(self, value: Any) -> Any:
        match value:
            case View():
                self.sources.append(self._access(value))
                return self.sources[-1]
            case Number(slots, dtype):
                return GivenNumber(slots[0], self._plan.slots[slots[0]].kind, dtype)
            case Constant(data, kind):
                return np.frombuffer(data, kind.dtype).reshape(kind.shape).copy()
            case Size():
                return value.value
            case list():
                return [self._convert(each) for each in value]
        return value

    def call_on_cpu(self, call: Call) -> Any:
        kinds = kinds_of(self._op)
        named = {
            name: _for_aten(call[name], kinds[name] == "Tensor") for name in call.keys() & kinds
        }
        if "dtype" in kinds:
            named["dtype"] = TO_TORCH[call["result"].dtype]
        return self._op(**named)


_known: RecentlyUsed[int, list[HostStep]] = RecentlyUsed(2**11)


def steps_of(plan: Plan) -> list[HostStep]:
    if (steps := _known.get(plan.id)) is None:
        steps = [HostStep(plan, step) for step in plan.steps]
        _known.put(plan.id, steps, len(steps) + 1)
    return steps
