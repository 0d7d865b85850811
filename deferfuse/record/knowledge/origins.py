"""Works out values from their histories, which csrc/origins.h keeps."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, cast

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.compat.torch_internals import call_unobserved
from deferfuse.errors import user_line
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.plan import Plan
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Node
from deferfuse.record.knowledge.facts import Facts
from deferfuse.record.knowledge.steps import HostRun, Lookup, unwritten
from deferfuse.record.knowledge.tracking import TrackedBundle

# The elements that the host computes to decide a check, beyond which it goes on with ranges.
_MOST_FOR_A_CHECK = 2**26
# The bytes that it computes to answer a read. The device is quicker at more.
_MOST_FOR_A_READ = 2**23

Results = Sequence[Facts | None] | Mapping[int, Facts | None]


class Origin(Protocol):
    digest: int  # equal for equal calls on equal operands
    has_data: bool  # whether its elements may be known, and not only their range

    def describe(self) -> tuple[Results | None, Any, list[int], list[int], list["Source"]]:
        """The facts of its results, once concluded. Its plan, numbers, offsets and operands."""

    def memory(self) -> tuple[object, int] | None:
        """For a block's CPU storage that has not changed: an owner and the address."""

    def conclude(self, results: Results, has_data: bool, /) -> None:
        """Keep these, and let go of its operands."""


# An origin and the number of one of its results. Without one: UNINITIALIZED, or nothing is known.
Source = tuple[Origin | None, int]


def _unconcluded(origin: Origin) -> list[tuple[Origin, Any]]:
    """The calls that have yet to be gone over, each with its description, operands first."""
    order, seen = [], set()
    stack: list[tuple[Origin, Any]] = [(origin, None)]
    while stack:
        origin, description = stack.pop()
        if description is not None:
            order.append((origin, description))
        elif origin not in seen:
            seen.add(origin)
            results, plan, _, _, operands = description = origin.describe()
            if results is None and plan is not None:
                stack.append((origin, description))
                stack += [(each, None) for each, _ in operands if each is not None]
    return order


class _Evaluation:
    def __init__(self) -> None:
        self._budget = _MOST_FOR_A_CHECK

    def facts_of(self, source: Source, kind: ArrayType) -> Facts | None:
        origin, result = source
        if origin is None:
            return unwritten(kind) if result == UNINITIALIZED else None
        results, plan, *_ = origin.describe()
        if results is None and plan is None:
            if (memory := origin.memory()) is None:
                return None
            return Facts(buffers.array_at(*memory, kind), kind.dtype)
        if results is None:
            results = self.conclude(_unconcluded(origin))
        return results.get(result) if isinstance(results, dict) else results[result]

    def conclude(self, calls: list[tuple[Origin, Any]]) -> Results:
        """Return the last call's results."""
        results: Results = ()
        for origin, (_, plan, numbers, offsets, operands) in calls:
            if isinstance(plan, Plan):
                results = self._results(self._start(plan, operands, numbers, offsets))
                has_data = any(each and isinstance(each.known, np.ndarray) for each in results)
            else:
                results, has_data = self.go_over(plan, operands, numbers, offsets), False
            origin.conclude(results, has_data)
        return results

    def _start(
        self, plan: Plan, operands: Sequence[Source], numbers: list[int], offsets: list[int]
    ) -> HostRun:
        pairs = zip(operands, plan.reads, strict=True)
        reads = [partial(self.facts_of, source, plan.storages[at]) for source, at in pairs]
        return HostRun(plan, [_once(each) for each in reads], numbers, offsets, self._budget)

    def _results(self, run: HostRun) -> list[Facts | None]:
        before = run.budget
        results = run.results()
        self._budget -= before - run.budget
        return results

    def go_over(
        self,
        tracked: TrackedBundle,
        operands: Sequence[Source],
        numbers: list[int],
        offsets: list[int],
        still_open: list[Node] | None = None,
    ) -> dict[int, Facts | None]:
        """A compiled graph's values. With `still_open`, decide its checks, and add the others."""
        values: dict[int, Facts | None] = {}

        def lookup(operand: int, kind: ArrayType) -> Lookup:
            if operand >= 0:
                return partial(values.get, operand)
            source = (
                (None, operand) if operand == UNINITIALIZED else operands[FIRST_INPUT - operand]
            )
            return _once(partial(self.facts_of, source, kind))

        for node in tracked.nodes:
            plan = node.plan
            reads = [*map(lookup, node.operands, (plan.storages[at] for at in plan.reads))]
            start = partial(
                HostRun,
                *(plan, reads),
                numbers[node.first_word : node.first_word + plan.word_count],
                offsets[node.first_offset : node.first_offset + plan.offset_count],
            )
            is_asked = still_open is not None and plan.checked
            if is_asked and not _passes(start(self._budget), plan.name, plan.line):
                cast(list[Node], still_open).append(node)
            values.update(zip(node.values, self._results(start(self._budget)), strict=True))
        return values

    def open_checks(self, origin: Origin) -> list[Any]:
        _, plan, numbers, offsets, operands = origin.describe()
        if isinstance(plan, Plan):
            run = self._start(plan, operands, numbers, offsets)
            return [] if _passes(run, plan.name, None) else [plan]
        still_open: list[Node] = []
        self.go_over(plan, operands, numbers, offsets, still_open)
        return still_open


def _once(lookup: Lookup) -> Lookup:
    found: list[Facts | None] = []

    def cached() -> Facts | None:
        if not found:
            found.append(lookup())
        return found[0]

    return cached


def _passes(run: HostRun, name: str, line: str | None) -> bool:
    try:
        return run.passes()
    except Exception as error:
        error.add_note(f"It was raised by {name} at {line or user_line()}.")
        raise


def open_checks(origin: Origin) -> list[Any]:
    """What the host cannot decide of a call: its plan, or some of a compiled graph's nodes.

    Raises the CPU's error if it knows that a check fails.
    """
    return call_unobserved(_Evaluation().open_checks, origin)


def known_elements(source: Source) -> np.ndarray | None:
    """A value's elements in the order of its storage, if the host has them at little cost."""
    origin, result = source
    if origin is None or not origin.has_data:
        return None
    if (results := origin.describe()[0]) is None:
        calls = _unconcluded(origin)
        plans = (plan for _, (_, plan, *_) in calls)
        if sum(getattr(plan, "result_bytes", 0) for plan in plans) > _MOST_FOR_A_READ:
            return None
        results = call_unobserved(_Evaluation().conclude, calls)
    facts = results[result]
    if facts is None or not facts.is_exact or not isinstance(facts.known, np.ndarray):
        return None
    return facts.known
