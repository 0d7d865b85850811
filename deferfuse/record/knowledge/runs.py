"""Goes over one call on the host: with its elements if those are known, and else with ranges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from deferfuse.compat.torch_internals import call_unobserved
from deferfuse.graph.plan import Plan
from deferfuse.ops import ranges
from deferfuse.ops.ranges import Operand, Range
from deferfuse.record.knowledge.facts import MOST_ELEMENTS, ZEROS, Access, Cases, Facts
from deferfuse.record.knowledge.steps import Call, GivenNumber, HostStep, steps_of
from deferfuse.record.planning.trials import same_random_state


class HostRun:
    """`look_up` gives what is known of an operand, by its place among the plan's reads. It is
    called only if a rule or a kernel needs that. `budget` is in elements that it may compute."""

    def __init__(
        self,
        plan: Plan,
        look_up: Callable[[int], Facts | None],
        numbers: Sequence[int],
        offsets: Sequence[int],
        budget: int,
    ) -> None:
        self._plan, self._look_up, self._numbers, self._offsets = plan, look_up, numbers, offsets
        self.budget = budget
        self.uses_cases = False
        self._is_exact = True  # nothing so far came of floats, which the device may round otherwise
        self._storages: dict[int, Facts | None] = {}

    def results(self) -> list[Facts | None]:
        for step in steps_of(self._plan):
            self._run(step)
        return [*map(self._facts, self._plan.results)]

    def passes(self) -> bool:
        """Whether all its checks are known to pass. Raises the CPU's error for one that fails."""
        steps, passes = steps_of(self._plan).copy(), True
        while not steps[-1].is_checked:
            steps.pop()
        for step in steps:
            if step.is_checked:
                passes &= self._passes(step)
            if step is not steps[-1]:
                self._run(step)
        return passes

    def integers(self) -> Range | None:
        """The range of all the integers that it reads or makes, if its checks are known to pass."""
        for step in steps_of(self._plan):
            if step.is_checked and not (step.spec.checks and step.spec.checks(self._call(step))):
                return None
            self._run(step)
        found = [ZEROS]
        for storage, kind in enumerate(self._plan.storages):
            if kind.dtype.kind in "iu":
                facts = self._facts(storage)
                found.append(facts.range if facts else ranges.any_of(kind.dtype))
        return ranges.union(found)

    def _facts(self, storage: int) -> Facts | None:
        if storage not in self._storages:
            reads = self._plan.reads
            if storage in reads:
                found = self._storages[storage] = self._look_up(reads.index(storage))
                self.uses_cases |= found is not None and found.uses_cases
                self._is_exact &= found is None or found.is_exact
            else:
                self._storages[storage] = Facts.of_unwritten(self._plan.storages[storage])
        return self._storages[storage]

    def _look(self, access: Access) -> np.ndarray | Range:
        if (facts := self._facts(access.view.storage)) is None:
            return ranges.any_of(access.view.dtype)
        return facts.through(access, self._offsets)

    def _resolve(self, argument: Any) -> Any:
        if type(argument) is Access:
            return Operand(argument.view.shape, argument.view.dtype, self._look, argument)
        if type(argument) is GivenNumber:
            return Operand((), argument.dtype, argument.among, self._numbers)
        if type(argument) is np.ndarray:
            return Operand(argument.shape, argument.dtype, np.asarray, argument)
        return [*map(self._resolve, argument)] if type(argument) is list else argument

    def _call(self, step: HostStep) -> Call:
        return step.fixed | {name: self._resolve(each) for name, each in step.given.items()}

    def _passes(self, step: HostStep) -> bool:
        if step.spec.checks is None:
            return False
        call = self._call(step)
        call["integers_in"] = _integers_in
        if (verdict := step.spec.checks(call)) is False and self._is_exact:
            call_unobserved(_try_on_cpu, step, call)
        # If that has not raised, the device's check has the last word.
        return bool(verdict)

    def _run(self, step: HostStep) -> None:
        call = self._call(step)
        if (results := self._compute(step, call)) is not None:
            self._is_exact &= step.is_exact
            for access, result in zip(step.destinations, results, strict=True):
                self._write_elements(access, result)
            return
        cases = self._cases(step, call)
        found = _ranges_of(step, call) if cases is None else [ranges.union(cases[1:])]
        self.uses_cases |= cases is not None
        for index, access in enumerate(step.destinations):
            self._write_range(access, found[index] if index < len(found) else None)
        facts = self._storages[step.destinations[0].view.storage]
        if cases is not None and facts is not None and cases.are_telling():
            facts.cases = cases

    def _compute(self, step: HostStep, call: Call) -> Sequence[np.ndarray] | None:
        if not step.runs_on_host or step.cost > self.budget:
            return None
        operands = _operands(step, call)
        elements = [each.data for each in operands if each.data is not None]
        if len(elements) < len(operands):
            return None
        self.budget -= step.cost
        if step.only_copies:
            return elements or [np.zeros((), bool)]
        try:
            if callable(step.spec.on_host):
                return [step.spec.on_host(call)]
            return call_unobserved(_results_on_cpu, step, call)
        except (RuntimeError, IndexError):
            return None  # the CPU has no kernel for these dtypes, or the device's check will fail

    def _write_elements(self, access: Access, result: np.ndarray) -> None:
        view = access.view
        if access.covers:
            storage = np.empty(access.size, view.dtype)
        else:
            old = self._facts(view.storage)
            is_known = old is not None and old.dtype == view.dtype and access.size <= MOST_ELEMENTS
            if old is None or not is_known or not isinstance(old.known, np.ndarray):
                self._write_range(access, Range.of(result))
                return
            storage = old.known.copy()
        target = access.elements(storage, self._offsets)
        result = result.reshape(view.shape) if result.size == target.size else result
        if result.dtype.kind == "f":
            # NumPy and ATen disagree on what a float that is out of range becomes.
            call_unobserved(lambda: torch.from_numpy(target).copy_(torch.from_numpy(result)))
        else:
            target[...] = result
        self._storages[view.storage] = Facts(storage, view.dtype, self._is_exact).counted()

    def _write_range(self, access: Access, found: Range | None) -> None:
        view = access.view
        found = found and found.stored_as(view.dtype)
        if found is not None and found.rises and len(view.shape) > 1:
            found = found._replace(rises=False)
        if found is not None and not access.covers:
            old = self._facts(view.storage)
            is_known = old is not None and old.dtype == view.dtype
            found = ranges.union([found, old.range]) if old is not None and is_known else None
        self._storages[view.storage] = facts = None if found is None else Facts(found, view.dtype)
        if facts is not None:
            facts.uses_cases, facts.is_exact = self.uses_cases, self._is_exact

    def _cases_of(self, access: Any, result: Access, operand: Operand) -> Cases | None:
        """For an operand whose elements line up with the result's."""
        if type(access) is not Access or not access.covers or access.view.dtype.kind not in "biu":
            return None
        view, facts = access.view, self._facts(access.view.storage)
        if (view.shape, view.strides) != (result.view.shape, result.view.strides):
            return None
        if facts is None or facts.dtype != view.dtype:
            return None
        if facts.cases is not None or not operand.lies_in(0, 1):
            return facts.cases
        low, high = operand.range.low, operand.range.high
        return Cases(facts, ranges.between(low, low), ranges.between(high, high))

    def _cases(self, step: HostStep, call: Call) -> Cases | None:
        """The ranges of an elementwise result where an operand of zeros and ones is each.

        Or `token * going + padding * (1 - going)`, in `generate`, would be as large as their sum.
        """
        result = step.destinations[0]
        if not step.spec.fuses or step.spec.range is None or not result.covers:
            return None
        found = {
            name: self._cases_of(each, result, call[name]) for name, each in step.given.items()
        }
        switch = next((each.switch for each in found.values() if each is not None), None)
        if switch is None:
            return None
        outcomes: list[Range] = []
        for case in ("where_low", "where_high"):
            narrowed = {
                name: Operand(call[name].shape, call[name].dtype, partial(getattr, cases), case)
                for name, cases in found.items()
                if cases is not None and cases.switch is switch
            }
            outcomes += filter(None, _ranges_of(step, call | narrowed))
        if len(outcomes) < 2:
            return None
        return Cases(switch, *(each.stored_as(result.view.dtype) for each in outcomes))


def _try_on_cpu(step: HostStep, call: Call) -> None:
    with same_random_state():
        step.call_on_cpu(call)


def _results_on_cpu(step: HostStep, call: Call) -> list[np.ndarray]:
    results = step.call_on_cpu(call)
    return [each.numpy() for each in (results if isinstance(results, tuple) else [results])]


def _integers_in(function: Plan, operands: Sequence[Range]) -> Range | None:
    """For a function that an op calls with any elements of these ranges."""

    def look_up(read: int) -> Facts:
        storage = function.reads[read]
        return Facts(Range(operands[storage].spans), function.storages[storage].dtype)

    return HostRun(function, look_up, (), (), budget=0).integers()


def _operands(step: HostStep, call: Call) -> list[Operand]:
    found = []
    for name in step.given:
        found += value if type(value := call[name]) is list else [value]
    return [each for each in found if type(each) is Operand]


def _ranges_of(step: HostStep, call: Call) -> list[Any]:
    """Of the step's first results."""
    spec, operands = step.spec, _operands(step, call)
    if step.only_copies:
        return [each.range for each in operands] or [ZEROS]
    if spec.range is None:
        return []
    dtype = call["result"].dtype if step.promotion is None else step.promotion[0]
    # The positions of the greatest floats are integers all the same.
    is_arithmetic = spec.fuses or (spec.on_host and len(step.destinations) == 1)
    if is_arithmetic and dtype.kind not in "biu":
        return []
    converted = [each.range for each in operands if spec.promotion and each.dtype != dtype]
    if any(each.stored_as(dtype) is not each for each in converted):
        return []
    found = spec.range(call)
    if found is None or isinstance(found, Range):
        return [found.stored_as(dtype) if found and step.promotion else found]
    return list(found)
