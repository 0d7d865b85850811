"""Failed values: which they are, and how failure spreads from launch to launch without a wait."""

import builtins
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from deferfuse.backends.pjrt import client
from deferfuse.backends.pjrt.buffers import (
    Buffer,
    DeviceError,
    download,
    is_out_of_memory,
    prefetch,
)
from deferfuse.errors import CompileError, user_line
from deferfuse.graph.failures import checks_in, stand_in
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.ops.tracing import Check
from deferfuse.runtime.plans import line_text
from deferfuse.runtime.recipes import Recipe

_MOST_UNSETTLED = 256

# Each may know a better reason for a failed launch than PjRt's, such as the death of another rank.
diagnoses: list[Callable[[], "Fault | None"]] = []
# Each is told that a fault is being reported, and is given the ids of the values that were kept.
when_skipped: list[Callable[[Collection[int]], None]] = []


@dataclass(frozen=True)
class Fault:
    error: type[Exception]
    message: str
    first_value: int = field(default=0, compare=False)  # of the op at fault, in its region

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, FailedInput):
            return error.fault
        if isinstance(error, CompileError):
            return cls(CompileError, str(error))
        if is_out_of_memory(error):
            return cls(torch.OutOfMemoryError, f"The tpu device ran out of memory. {error}")
        for diagnose in diagnoses:
            if (fault := diagnose()) is not None:
                return fault
        return cls(RuntimeError, f"A launch failed on the tpu device. {error}")

    def at_call(self) -> Exception:
        return self.error(self.message)

    def at_read(self) -> Exception:
        return self.error(
            f"{self.message}\nIt was deferred, and found when {user_line()} read a result. "
            "Set TORCH_TPU_LAUNCH_BLOCKING=1 to stop at the call."
        )


class FailedInput(Exception):
    """A region reads a value that could not be made, and so has no buffer."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class _Launch(NamedTuple):
    region: Region
    recipe: Recipe
    checks: Sequence[Check]
    flags: Buffer | None
    first: int  # of its region, or of the one that it is a piece of
    skips: bool
    renamed: Mapping[int, int] = {}  # after it, the old id of each new one


def _raised(launch: _Launch) -> dict[int, Fault]:
    """The faults of the launch's own checks, by node."""
    faults: dict[int, Fault] = {}
    nodes = launch.recipe.program.nodes
    if launch.flags is None:
        return faults
    for index in np.flatnonzero(download(launch.flags)).tolist():
        check = launch.checks[index]
        node = nodes[check.node]
        error_type = getattr(builtins, check.error, None) or getattr(torch.linalg, check.error)
        line = line_text(launch.region.lines[node.first_line])
        message = f"{node.plan.name} at {line} {check.message}."
        faults.setdefault(check.node, Fault(error_type, message, node.first_value))
    return faults


class PendingErrors:
    """Follows launches in order, reading each one's flags only once they are ready."""

    def __init__(self) -> None:
        self.failed: dict[int, Fault] = {}
        self.unsettled: deque[_Launch] = deque()
        self.suspects: set[int] = set()  # the values that an unsettled launch may yet fail
        self.unreported: dict[Fault, None] = {}  # in their order
        # Until the next report: the values whose update was skipped, and with them those that were
        # made from them. They are sound, but reading one is what reports its fault.
        self.kept: set[int] = set()
        self.affected: dict[int, Fault] = {}
        self.skips = True  # except in a block's region, which is rolled back and reported whole
        self.escaped: Fault | None = None  # of a value that a collective took to other ranks

    def follow(
        self, region: Region, recipe: Recipe, checks: Sequence[Check], flags: Buffer | None
    ) -> None:
        self.unsettled.append(
            _Launch(region, recipe, checks, flags if checks else None, region.first, self.skips)
        )
        if checks and flags is not None and not client.backend().is_host:
            prefetch(flags)
        if checks or not self.suspects.isdisjoint(region.inputs):
            self.suspects.update(map(region.first.__add__, recipe.new_places))
        while self.unsettled:
            oldest = self.unsettled[0].flags
            if (
                oldest is not None
                and not oldest.is_ready()
                and len(self.unsettled) <= _MOST_UNSETTLED
            ):
                return
            self._settle_oldest()

    def settle(self, through: float = np.inf) -> None:
        """Wait for the launches that made values with ids up to `through`."""
        while self.unsettled and self.unsettled[0].first <= through:
            self._settle_oldest()

    def has_failed(self, ids: Collection[int]) -> bool:
        """Whether any of these has. It waits only for a check that could decide that."""
        if not self.suspects.isdisjoint(ids):
            self.settle()
        return not self.failed.keys().isdisjoint(ids)

    def note(self, fault: Fault) -> None:
        """The next `synchronize` raises it, unless a read does first."""
        if self.skips:
            self.unreported[fault] = None

    def note_skip(self, identity: int, fault: Fault) -> None:
        self.note(fault)
        self.kept.add(identity)
        self.affected[identity] = fault

    def report(self) -> Fault | None:
        """The first fault that has not been raised. It stands for all that have happened so far."""
        self.settle()
        first, kept = next(iter(self.unreported), None), self.kept
        self.unreported, self.affected, self.kept = {}, {}, set()
        for listener in when_skipped if kept else ():
            listener(kept)
        return first

    def _drop(self, ids: Iterable[int]) -> None:
        for identity in ids if self.failed or self.affected else ():
            self.failed.pop(identity, None)
            self.affected.pop(identity, None)
            self.kept.discard(identity)

    def forget(self, ids: Iterable[int]) -> None:
        """Drop the faults of values that are gone, once the launches that read them are settled."""
        if self.unsettled:
            last = self.unsettled[-1]
            self.unsettled[-1] = last._replace(
                region=last.region._replace(dropped=(*last.region.dropped, *ids))
            )
        else:
            self._drop(ids)

    def rename(self, ids: Mapping[int, int]) -> None:
        """`ids` has the old id of each new one."""
        for new, old in ids.items() if self.failed or self.affected else ():
            for table in (self.failed, self.affected):
                if old in table:
                    table[new] = table.pop(old)
            if old in self.kept:
                self.kept ^= {old, new}

    def hand_over(self, ids: Mapping[int, int], first: int) -> None:
        """`rename`, once the latest launches, the pieces of the region `first`, are settled."""
        if not self.unsettled:
            return self.rename(ids)
        launches = [each._replace(first=min(each.first, first)) for each in self.unsettled]
        launches[-1] = launches[-1]._replace(renamed={**launches[-1].renamed, **ids})
        self.unsettled = deque(launches)
        self.suspects.update([new for new, old in ids.items() if old in self.suspects])
        return None

    def _settle_oldest(self) -> None:
        launch = self.unsettled[0]
        region, nodes = launch.region, launch.recipe.program.nodes
        try:
            raised, has_run = _raised(launch), True
        except DeviceError as error:
            raised, has_run = dict.fromkeys(range(len(nodes)), Fault.of(error)), False
        if not self.affected.keys().isdisjoint(region.inputs):
            affected = _spread(launch, self.affected, {})
            self.affected.update((at, affected[value]) for at, value in _results(launch, affected))
        if raised or not self.failed.keys().isdisjoint(region.inputs):
            self._fail(launch, raised, may_keep=has_run and launch.skips)
        self.rename(launch.renamed)
        self.unsettled.popleft()
        if self.suspects:
            self.suspects -= {*launch.renamed, *map(region.first.__add__, launch.recipe.new_places)}
        self._drop(chain(region.dropped, region.consumed))

    def _fail(self, launch: _Launch, raised: dict[int, Fault], may_keep: bool) -> None:
        program, faults = launch.recipe.program, _spread(launch, self.failed, raised)
        for node in program.nodes if program.ranks else ():
            if node.plan.has_effect and self.escaped is None:
                self.escaped = next(filter(None, map(faults.get, node.operands)), None)
        checks = checks_in(program.nodes)
        causes = sum(checks.get(program.nodes[index].first_value, 0) for index in raised)
        # A check that failed because its operand had is no news.
        own = (
            fault
            for at, fault in raised.items()
            if faults.get(program.nodes[at].first_value) is fault
        )
        self.unreported.update(dict.fromkeys(own if launch.skips else ()))
        for identity, value in _results(launch, faults):
            if may_keep and stand_in(value, program.guards, causes) not in faults:
                self.kept.add(identity)
                self.affected[identity] = faults[value]
            else:
                self.failed[identity] = faults[value]


def _results(launch: _Launch, values: Collection[int]) -> list[tuple[int, int]]:
    """Those of the values that are live, each after its id."""
    live = enumerate(launch.recipe.graph.live, launch.region.first)
    return [(identity, value) for identity, value in live if value in values]


def _spread(
    launch: _Launch, known: Mapping[int, Fault], raised: Mapping[int, Fault]
) -> dict[int, Fault]:
    """The fault of each operand that has one, given those `known` by id and `raised` by node."""
    inputs = enumerate(launch.region.inputs)
    faults = {FIRST_INPUT - index: known[each] for index, each in inputs if each in known}
    for index, node in enumerate(launch.recipe.program.nodes):
        for value, reads in zip(node.values, node.plan.flows, strict=True):
            # An inherited fault comes first: it may be what made this op's own check fail.
            causes = [faults.get(node.operands[read]) for read in reads] + [raised.get(index)]
            if (cause := next(filter(None, causes), None)) is not None:
                faults[value] = cause
    return faults
