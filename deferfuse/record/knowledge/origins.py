"""Works out values from their histories, which csrc/origins.h keeps."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.errors import user_line
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.plan import Plan
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Node, pack
from deferfuse.record.knowledge.facts import Facts
from deferfuse.record.knowledge.runs import HostRun
from deferfuse.record.knowledge.tracking import TrackedBundle

# The elements that the host computes to decide a check, beyond which it goes on with ranges.
_MOST_FOR_A_CHECK = 2**26
# The bytes that it computes to answer a read. The device is quicker at more.
_MOST_FOR_A_READ = 2**23
_MOST_REMEMBERED_BYTES, _ENTRY_BYTES = 2**22, 2**10

Results = Sequence[Facts | None] | Mapping[int, Facts | None]


class Origin(Protocol):
    digest: int  # equal for equal calls on equal operands
    has_data: bool  # whether its elements may be known, and not only their range
    results: Results | None  # once they have been concluded

    def describe(self) -> tuple[Any, list[int], list[int], list["Source"]]:
        """Its plan, or None for a block's memory, and its numbers, offsets and operands."""

    def memory(self) -> tuple[object, int] | None:
        """For a block's CPU storage that has not changed: an owner and the address."""

    def conclude(self, results: Results, has_data: bool, /) -> None:
        """Keep these, and let go of its operands."""


# An origin and the number of one of its results. Without one: UNINITIALIZED, or nothing is known.
Source = tuple[Origin | None, int]
Described = tuple[Origin, tuple[Any, list[int], list[int], list[Source]]]


class Verdict(NamedTuple):
    still_open: list[Any]  # the call's plan, or some of a compiled graph's nodes
    is_general: bool  # it holds for any call with the same digest


# One thread at a time goes over histories, which threads may share.
_lock = threading.RLock()
# The results of calls that a loop repeats, such as those that build a mask from `arange`.
_remembered: RecentlyUsed[Hashable, Any] = RecentlyUsed(_MOST_REMEMBERED_BYTES)


def _unconcluded(origin: Origin) -> list[Described]:
    """The calls that have yet to be gone over, operands first."""
    order, seen = [], set()
    stack: list[tuple[Origin, Any]] = [(origin, None)]
    while stack:
        origin, description = stack.pop()
        if description is not None:
            order.append((origin, description))
        elif origin not in seen and origin.results is None:
            seen.add(origin)
            if origin.has_data and (results := _remembered.get(origin.digest)) is not None:
                origin.conclude(results, True)
            elif (description := origin.describe())[0] is not None:
                stack.append((origin, description))
                stack += [(each, None) for each, _ in description[3] if each is not None]
    return order


def _outline(plan: Plan, numbers: list[int], offsets: list[int], reads: list[Any]) -> Hashable:
    """All that the ranges of a call's results depend on, if none of its operands is large."""
    switches = _switches(reads)
    parts: list[Hashable] = []
    for facts in reads:
        if facts is None:
            parts.append(None)
        elif isinstance(facts.known, np.ndarray) and facts.known.nbytes > _ENTRY_BYTES // 4:
            return None
        else:
            known = facts.known.tobytes() if isinstance(facts.known, np.ndarray) else facts.known
            switch = switches.index(facts.cases.switch if facts.cases else facts)
            cases = facts.cases and facts.cases[1:]
            parts.append((known, cases, switch, facts.uses_cases, facts.is_exact))
    return plan.id, *numbers, *offsets, *parts


def _switches(reads: list[Facts | None]) -> list[Facts | None]:
    return [each.cases.switch if each and each.cases else each for each in reads]


class _Evaluation:
    def __init__(self) -> None:
        self._budget, self._uses_cases = _MOST_FOR_A_CHECK, False

    def facts_of(self, source: Source, kind: ArrayType) -> Facts | None:
        origin, result = source
        if origin is None:
            return Facts.of_unwritten(kind) if result == UNINITIALIZED else None
        if (results := origin.results) is None:
            self.conclude(_unconcluded(origin))
            if (results := origin.results) is None:
                memory = origin.memory()
                return (
                    None if memory is None else Facts(buffers.array_at(*memory, kind), kind.dtype)
                )
        return results.get(result) if isinstance(results, dict) else results[result]

    def conclude(self, calls: list[Described]) -> None:
        for origin, (plan, numbers, offsets, operands) in calls:
            if not isinstance(plan, Plan):
                origin.conclude(self._go_over(plan, numbers, offsets, operands), False)
                continue
            kinds = map(plan.storages.__getitem__, plan.reads)
            reads = [*map(self.facts_of, operands, kinds)]
            if not origin.has_data:
                origin.conclude(self._ranges(plan, numbers, offsets, reads), False)
                continue
            results = self._results(
                HostRun(plan, reads.__getitem__, numbers, offsets, self._budget)
            )
            has_data = all(map(_has_data, results))
            origin.conclude(results, has_data)
            if has_data and plan.result_bytes <= _MOST_REMEMBERED_BYTES // 64:
                _remembered.put(origin.digest, results, _ENTRY_BYTES + plan.result_bytes)

    def _ranges(
        self, plan: Plan, numbers: list[int], offsets: list[int], reads: list[Facts | None]
    ) -> list[Facts | None]:
        """Each token of `generate` comes of the same calls, on operands with the same ranges."""
        outline, switches = _outline(plan, numbers, offsets, reads), _switches(reads)
        if outline is not None and (known := _remembered.get(outline)) is not None:
            return [facts and facts.like(switches[at]) for facts, at in known]
        results = self._results(HostRun(plan, reads.__getitem__, numbers, offsets, self._budget))
        own = [each.cases.switch if each and each.cases else None for each in results]
        is_small = plan.result_bytes <= _ENTRY_BYTES or not any(map(_has_data, results))
        if outline is not None and reads and is_small and {*own} <= {*switches, None}:
            places = [switches.index(each) if each else 0 for each in own]
            models = [each and each.like(None) for each in results]
            _remembered.put(outline, [*zip(models, places, strict=True)], _ENTRY_BYTES)
        return results

    def _results(self, run: HostRun) -> list[Facts | None]:
        before = run.budget
        results = run.results()
        self._budget -= before - run.budget
        return results

    def _passes(self, run: HostRun, name: str, line: str | None) -> bool:
        try:
            passes = run.passes()
        except Exception as error:
            error.add_note(f"It was raised by {name} at {line or user_line()}.")
            raise
        self._uses_cases |= run.uses_cases
        return passes

    def _go_over(
        self,
        tracked: TrackedBundle,
        numbers: list[int],
        offsets: list[int],
        operands: Sequence[Source] | Mapping[int, Source],
        still_open: list[Node] | None = None,
    ) -> dict[int, Facts | None]:
        """A compiled graph's values. With `still_open`, decide its checks, and add the others."""
        values: dict[int, Facts | None] = {}

        def facts_of(operand: int, kind: ArrayType) -> Facts | None:
            if operand >= 0:
                return values.get(operand)
            is_input = operand != UNINITIALIZED
            return self.facts_of(
                operands[FIRST_INPUT - operand] if is_input else (None, operand), kind
            )

        for node, is_needed in tracked.nodes:
            plan = node.plan
            is_asked = still_open is not None and plan.checked
            if not (is_asked or is_needed):
                continue
            reads = [*map(facts_of, node.operands, map(plan.storages.__getitem__, plan.reads))]
            _, last_word, last_offset, _ = node.end
            own = numbers[node.first_word : last_word], offsets[node.first_offset : last_offset]
            # A model's layers all make the same calls on the same small values.
            name = "passes", (outline := _outline(plan, *own, reads) if is_asked else None)
            if still_open is not None and is_asked and not _remembered.get(name):
                run = HostRun(plan, reads.__getitem__, *own, self._budget)
                if not self._passes(run, plan.name, plan.line):
                    still_open.append(node)
                elif outline is not None and not run.uses_cases:
                    _remembered.put(name, True, _ENTRY_BYTES)
            if is_needed:
                values.update(zip(node.values, self._ranges(plan, *own, reads), strict=True))
        return values

    def decide(self, plan: Any, numbers: list[int], offsets: list[int], operands: Any) -> Verdict:
        still_open: list[Any] = []
        if isinstance(plan, Plan):

            def look_up(read: int) -> Facts | None:
                return self.facts_of(operands[read], plan.storages[plan.reads[read]])

            run = HostRun(plan, look_up, numbers, offsets, self._budget)
            still_open += [] if self._passes(run, plan.name, None) else [plan]
        else:
            self._go_over(plan, numbers, offsets, operands, still_open)
        # A digest does not tell whether two values of zeros and ones are the same one.
        return Verdict(still_open, is_general=not self._uses_cases)


def _has_data(facts: Facts | None) -> bool:
    return facts is not None and isinstance(facts.known, np.ndarray)


def decide(origin: Origin) -> Verdict:
    """What the host can say of a call's checks. Raises the CPU's error for one that fails."""
    with _lock:
        return _Evaluation().decide(*origin.describe())


def passes(
    tracked: TrackedBundle, numbers: list[int], offsets: list[int], sources: Mapping[int, Source]
) -> bool:
    """Whether the host knows that all the checks pass, of a bundle whose numbers never change."""
    digests = [(origin and origin.digest, result) for origin, result in sources.values()]
    name = tracked.bundle.id, fingerprint(pack(offsets)), *digests
    with _lock:
        if _remembered.get(name):
            return True
        try:
            still_open, is_general = _Evaluation().decide(tracked, numbers, offsets, sources)
        except (IndexError, RuntimeError):
            return False
        if is_general and not still_open:
            _remembered.put(name, True, _ENTRY_BYTES)
    return not still_open


def known_elements(source: Source) -> np.ndarray | None:
    """A value's elements in the order of its storage, if the host has them at little cost."""
    origin, result = source
    if origin is None or not origin.has_data:
        return None
    with _lock:
        if calls := _unconcluded(origin):
            plans = [description[0] for _, description in calls]
            if sum([getattr(plan, "result_bytes", 0) for plan in plans]) > _MOST_FOR_A_READ:
                return None
            _Evaluation().conclude(calls)
    facts = None if (results := origin.results) is None else results[result]
    if facts is None or not facts.is_exact or not isinstance(facts.known, np.ndarray):
        return None
    return facts.known
