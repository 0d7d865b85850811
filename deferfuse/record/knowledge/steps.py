"""Goes over one plan's steps on the host: with ATen's kernels if the operands are known, and
otherwise with each op's rule for ranges."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch

from deferfuse.compat.torch_internals import Op, schema_of
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Constant, Number, Plan, Size, SlotKind, Step
from deferfuse.ops import ranges, schemas
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.ranges import Operand, Range, Verdict
from deferfuse.ops.registry import OpSpec
from deferfuse.record.knowledge.facts import MOST_ELEMENTS, ZEROS, Cases, Facts, elements_of
from deferfuse.record.knowledge.tracking import only_copies, runs_on_host
from deferfuse.record.planning.steps import flatten
from deferfuse.record.planning.trials import same_random_state

Call = dict[str, Any]
# Gives what is known of an operand. It is called only if a rule or a kernel needs that.
Lookup = Callable[[], Facts | None]


@cache
def _parameters(op: Op) -> dict[str, Any]:
    return {each.name: each for each in schema_of(op).arguments}


@cache
def _positional(op: Op, keywords: frozenset[str]) -> list[str]:
    """The names of a step's positional arguments."""
    names = (name for name, each in _parameters(op).items() if not each.kwarg_only)
    return [name for name in names if name not in keywords and name not in schemas.PLUMBING]


@cache
def _takes_tensors(op: Op) -> frozenset[str]:
    kinds = _parameters(op).items()
    return frozenset(name for name, each in kinds if schemas.type_name(each) == "Tensor")


def _tensor_for(operand: Operand) -> torch.Tensor:
    """Unknown elements, which only a failing call can have, are made up."""
    if (data := operand.data) is not None:
        return torch.from_numpy(data)
    element = torch.full((), operand.bad_element, dtype=TO_TORCH[operand.dtype], device="cpu")
    return element.expand(operand.shape)


def _call_on_cpu(op: Op, call: Call) -> Any:
    def convert(value: Any, is_tensor: bool) -> Any:
        if isinstance(value, list):
            return [convert(each, is_tensor) for each in value]
        if isinstance(value, Operand):
            return _tensor_for(value) if is_tensor else _tensor_for(value).item()
        if isinstance(value, ArrayType):
            return torch.empty(value.shape, dtype=TO_TORCH[value.dtype], device="cpu")
        return TO_TORCH[value] if isinstance(value, np.dtype) else value

    parameters, tensors = _parameters(op), _takes_tensors(op)
    named = {name: convert(call[name], name in tensors) for name in call if name in parameters}
    if "dtype" in parameters:
        named["dtype"] = TO_TORCH[call["result"].dtype]
    return op(**named)


def _operands(call: Call) -> list[Operand]:
    return [each for each in flatten([*call.values()]) if isinstance(each, Operand)]


class HostRun:
    """One call of a plan. `budget` is the count of elements that it may still compute."""

    def __init__(
        self,
        plan: Plan,
        reads: Sequence[Lookup],
        numbers: Sequence[int],
        offsets: Sequence[int],
        budget: int,
    ) -> None:
        self._plan, self._numbers, self._offsets, self.budget = plan, numbers, offsets, budget
        self._lookups = dict(zip(plan.reads, reads, strict=True))
        self._written: dict[int, Facts | None] = {}

    def _facts(self, storage: int) -> Facts | None:
        if storage in self._written:
            return self._written[storage]
        if storage in self._lookups:
            return self._lookups[storage]()
        return unwritten(self._plan.storages[storage])

    def _offset(self, view: View) -> int:
        return view.offset if view.offset_slot is None else self._offsets[view.offset_slot]

    def _covers(self, view: View) -> bool:
        return view.offset_slot is None and view.covers(self._plan.storages[view.storage])

    def _look(self, view: View) -> np.ndarray | Range:
        if (facts := self._facts(view.storage)) is None:
            return ranges.any_of(view.dtype)
        return facts.through(self._plan.storages[view.storage], view, self._offset(view))

    def _number(self, number: Number) -> np.ndarray | Range:
        word, slot = self._numbers[number.slots[0]], self._plan.slots[number.slots[0]]
        if slot.kind is SlotKind.INTEGER:
            return np.array(word).astype(number.dtype)
        if slot.kind is not SlotKind.FLOAT or number.dtype.kind not in "biuf":
            return ranges.any_of(number.dtype)
        with np.errstate(all="ignore"):
            return np.array(struct.unpack("d", struct.pack("q", word))[0]).astype(number.dtype)

    def _resolve(self, argument: Any) -> Any:
        match argument:
            case View():
                return Operand(argument.shape, argument.dtype, partial(self._look, argument))
            case Number():
                return Operand((), argument.dtype, partial(self._number, argument))
            case Constant(data, kind):
                array = np.frombuffer(data, kind.dtype).reshape(kind.shape)
                return Operand(kind.shape, kind.dtype, array.copy)
            case Size():
                return argument.value
            case list():
                return [self._resolve(each) for each in argument]
        return argument

    def _call(self, step: Step) -> Call:
        keywords = cast(OpSpec, step.rule).keywords
        names = ["self"] if step.op is None else _positional(step.op, keywords)
        pairs = (*zip(names, step.arguments, strict=False), *step.keywords.items())
        call = {name: self._resolve(argument) for name, argument in pairs}
        call["result"] = next(view for view in step.destinations if view is not None).type
        return call

    def results(self) -> list[Facts | None]:
        for step in self._plan.steps:
            self._run(step, self._call(step))
        return [self._facts(storage) for storage in self._plan.results]

    def passes(self) -> bool:
        """Whether all its checks are known to pass. Raises the CPU's error for one that fails."""
        steps, passes = self._plan.steps, True
        last = max(index for index, step in enumerate(steps) if "require" in step.rule.needs)
        for index, step in enumerate(steps[: last + 1]):
            call = self._call(step)
            if "require" in step.rule.needs:
                passes &= self._passes(step, call)
            if index < last:
                self._run(step, call)
        return passes

    def _passes(self, step: Step, call: Call) -> bool:
        rule = cast(OpSpec, step.rule).checks
        verdict: Verdict = None if rule is None else rule(call)
        if verdict is False:
            with same_random_state():
                _call_on_cpu(step.op, call)
        # If the CPU lets it through after all, the device's check has the last word.
        return bool(verdict)

    def _run(self, step: Step, call: Call) -> None:
        destinations = [view for view in step.destinations if view is not None]
        if (results := self._compute(step, call)) is not None:
            sources = [self._facts(view.storage) for view in step.sources()]
            is_exact = all(view.dtype.kind != "f" for view in (*step.sources(), *destinations))
            is_exact &= all(each is None or each.is_exact for each in sources)
            for view, result in zip(destinations, results, strict=True):
                self._write_elements(view, result, is_exact)
            return
        cases = self._cases(step, call)
        found = _ranges_of(step, call) if cases is None else [ranges.union(cases[1:])]
        for index, view in enumerate(destinations):
            self._write_range(view, found[index] if index < len(found) else None)
        facts = self._written[destinations[0].storage]
        if cases is not None and facts is not None and _tell_more(cases):
            facts.cases = cases

    def _compute(self, step: Step, call: Call) -> Sequence[Any] | None:
        spec, operands, size = cast(OpSpec, step.rule), _operands(call), call["result"].size
        # An op that takes indices reads only what they name.
        cost = size + (0 if spec.checks else sum(each.size for each in operands))
        if size > MOST_ELEMENTS or cost > self.budget or not runs_on_host(step):
            return None
        if any(each.data is None for each in operands):
            return None
        self.budget -= cost
        if only_copies(step):
            return [torch.from_numpy(operands[0].data) if operands else torch.tensor(0)]
        try:
            results = spec.on_host(call) if callable(spec.on_host) else _call_on_cpu(step.op, call)
        except (RuntimeError, IndexError):
            return None  # the CPU has no kernel for these dtypes, or the device's check will fail
        return results if isinstance(results, tuple) else [results]

    def _write_elements(self, view: View, result: torch.Tensor, is_exact: bool) -> None:
        base = self._plan.storages[view.storage]
        old = None if self._covers(view) else self._facts(view.storage)
        if self._covers(view):
            storage = np.empty(view.type.size, view.dtype)
        elif old is not None and isinstance(old.known, np.ndarray) and old.dtype == view.dtype:
            if base.size > MOST_ELEMENTS:
                return self._write_range(view, None)
            storage, is_exact = old.known.copy(), is_exact and old.is_exact
        else:
            return self._write_range(view, Range.of(result.numpy()))
        target = torch.from_numpy(elements_of(storage, view, self._offset(view)))
        target.copy_(result.reshape(view.shape) if result.numel() == target.numel() else result)
        self._written[view.storage] = Facts(storage, view.dtype, is_exact)
        return None

    def _write_range(self, view: View, found: Range | None) -> None:
        found = found and found.stored_as(view.dtype)
        if found is not None and found.rises and len(view.shape) > 1:
            found = replace(found, rises=False)
        if found is not None and not self._covers(view):
            old = self._facts(view.storage)
            if old is None or old.dtype != view.dtype:
                found = None
            else:
                rest = old.known if isinstance(old.known, Range) else Range.of(old.known)
                found = ranges.union([found, rest])
        self._written[view.storage] = None if found is None else Facts(found, view.dtype)

    def _cases_of(self, view: Any, result: View, operand: Operand) -> Cases | None:
        """For an operand whose elements line up with the result's."""
        layout = result.shape, result.strides
        if not isinstance(view, View) or (view.shape, view.strides) != layout:
            return None
        facts = self._facts(view.storage) if self._covers(view) else None
        if facts is None or facts.dtype != view.dtype or view.dtype.kind not in "biu":
            return None
        if facts.cases is not None or not operand.lies_in(0, 1):
            return facts.cases
        low, high = operand.range.low, operand.range.high
        return Cases(facts, ranges.between(low, low), ranges.between(high, high))

    def _cases(self, step: Step, call: Call) -> Cases | None:
        """The ranges of an elementwise result where an operand of zeros and ones is each.

        Or `token * going + padding * (1 - going)`, in `generate`, would be as large as their sum.
        """
        result, spec = step.destinations[0], cast(OpSpec, step.rule)
        if not spec.fuses or spec.range is None or result is None or not self._covers(result):
            return None
        names = zip(_positional(step.op, spec.keywords), step.arguments, strict=False)
        found = {name: self._cases_of(view, result, call[name]) for name, view in names}
        switch = next((each.switch for each in found.values() if each is not None), None)
        if switch is None:
            return None
        outcomes = []
        for case in ("where_low", "where_high"):
            narrowed = {
                name: Operand(call[name].shape, call[name].dtype, partial(getattr, cases, case))
                for name, cases in found.items()
                if cases is not None and cases.switch is switch
            }
            outcomes += filter(None, _ranges_of(step, call | narrowed))
        if len(outcomes) < 2:
            return None
        return Cases(switch, *(each.stored_as(result.dtype) for each in outcomes))


def _tell_more(cases: Cases) -> bool:
    """A value of zeros and ones that the switch does not decide makes a better switch itself."""
    whole = ranges.union(cases[1:])
    is_decided = all(each.low == each.high for each in cases[1:])
    return cases.where_low != cases.where_high and (is_decided or whole.low < 0 or whole.high > 1)


def _ranges_of(step: Step, call: Call) -> list[Any]:
    """Of the step's first results."""
    if only_copies(step):
        return [each.range for each in _operands(call)] or [ZEROS]
    spec = cast(OpSpec, step.rule)
    if spec.range is None:
        return []
    if spec.fuses or spec.on_host:
        dtype = call["result"].dtype if step.promotion is None else step.promotion[0]
        operands = [each for each in _operands(call) if each.dtype != dtype]
        # The positions of the greatest floats are integers all the same.
        if dtype.kind not in "biu" and (spec.fuses or len(step.destinations) == 1):
            return []
        if spec.promotion and any(
            each.range.stored_as(dtype) is not each.range for each in operands
        ):
            return []
    found = spec.range(call)
    if found is not None and step.promotion is not None:
        found = found.stored_as(step.promotion[0])
    return list(found) if isinstance(found, tuple) else [found]


def unwritten(kind: ArrayType) -> Facts:
    is_small = kind.size <= MOST_ELEMENTS
    return Facts(np.zeros(kind.size, kind.dtype) if is_small else ZEROS, kind.dtype)
