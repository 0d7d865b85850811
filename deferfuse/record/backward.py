"""Replays a backward pass whose graph has been seen, in place of autograd's engine.

The tape gets the very entries that the engine gave it before, so nothing later can tell. A graph
with anything in it that runs Python is left to the engine. csrc/backward.h walks the graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import itemgetter, ne
from typing import Any

import torch

from deferfuse.backends.pjrt import client
from deferfuse.cache.probation import Sightings
from deferfuse.compat.torch_internals import is_autograd_observed
from deferfuse.counters import counters
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Bundle, Node, decode_nodes, unpack
from deferfuse.liveness.analysis import ancestors_in
from deferfuse.ops.dtypes import array_type
from deferfuse.record import native
from deferfuse.record.knowledge import origins
from deferfuse.record.knowledge.tracking import TrackedBundle, tracked_in
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.plans import known_plans

_MOST_OPS = 250_000
# After this many passes in a row that were not replayed, only one in a few is looked at.
_PATIENCE, _SAMPLING = 256, 7
_NO_TENSOR = -1


@dataclass
class _Replay:
    native: Any
    digest: int  # of all that it records and makes
    numbers: list[int]
    checks: TrackedBundle
    checked_tensors: list[int]
    placement: int
    starts: list[int]  # the offset of each tensor when it was learnt
    # The tensors with which the engine has been seen to record the same at another offset. A few
    # formulas do not, such as that of `slice_scatter`. None once this has turned out to be one.
    movable: set[int] | None = field(default_factory=set)

    def moved(self, starts: list[int]) -> set[int]:
        return set(compress(count(), map(ne, self.starts, starts)))

    def fits(self, walk: Any) -> bool:
        return walk.placement == self.placement or self.moved(walk.starts()) <= (
            self.movable or set()
        )

    def passes_checks(self, walk: Any) -> bool:
        """An index may have been changed since the forward pass, behind autograd's back."""
        sources = {tensor: walk.source_of(tensor) for tensor in self.checked_tensors}
        return origins.passes(self.checks, self.numbers, walk.offsets_for(self.native), sources)


class _Unrepeatable(Exception):
    """The engine did more than record ops on what the graph had saved."""


class _Lesson:
    """Looks at a tape before and after the engine runs. It keeps no saved tensor alive."""

    def __init__(self, tape: Any, walk: Any) -> None:
        self._tape, self._key, self._placement = tape, walk.key, walk.placement
        self._counts, self._detours, self._made = tape.counts(), tape.detours, tape.made_bytes
        self._start = tape.lengths
        self._leaves = walk.leaves()
        # Of the first tensor on each storage, by its cell and by its pending value.
        self._by_cell: dict[int, int] = {}
        self._by_value: dict[int, int] = {}
        self._layouts: list[tuple[int, int]] = []
        for index, (cell, value, offset, width) in enumerate(walk.describe()):
            self._by_cell.setdefault(cell, index)
            self._by_value.setdefault(value, index)
            self._layouts.append((offset, width))

    def _nodes(self, program: list[int], length: int, cells: list[int]) -> list[Node]:
        first = self._start[3]

        def renumbered(operand: int) -> int:
            if operand >= first or operand == UNINITIALIZED:
                return operand - first * (operand >= 0)
            if operand >= 0:
                tensor = self._by_value.get(operand)
            else:
                tensor = self._by_cell.get(cells[FIRST_INPUT - operand])
            if tensor is None:
                raise _Unrepeatable
            return FIRST_INPUT - tensor

        nodes = decode_nodes(program, length, known_plans)
        for node in nodes:
            if node.plan.checked or node.plan.random or node.plan.has_effect:
                raise _Unrepeatable
            node.operands = tuple(map(renumbered, node.operands))
        return nodes

    def _offsets(self, nodes: list[Node], recorded: list[int]) -> list[tuple[int, int]]:
        """An offset into a saved tensor's storage follows that tensor's."""
        ancestors, offsets = ancestors_in(nodes), []
        for node in nodes:
            operands = dict(zip(node.plan.reads, node.operands, strict=True))
            for slot, view in zip(node.offset_slots, node.plan.offset_views, strict=True):
                operand = operands.get(view.storage, UNINITIALIZED)
                tensor = max(FIRST_INPUT - ancestors.get(operand, operand), _NO_TENSOR)
                start, width = self._layouts[tensor] if tensor >= 0 else (0, view.dtype.itemsize)
                if width != view.dtype.itemsize:
                    raise _Unrepeatable
                offsets.append((tensor, recorded[slot] - start))
        return offsets

    def _results(self, live: set[int]) -> tuple[list[Any], list[Any]]:
        """The gradients that were added to, and the new ones."""
        first, sums, gradients = self._start[3], [], []
        for number, (leaf, earlier) in enumerate(self._leaves):
            if (gradient := leaf.grad) is None:
                continue
            kind, _, value = self._tape.inspect(gradient)
            if value < first or gradient.is_conj() or gradient.is_neg():
                raise _Unrepeatable
            if earlier != _NO_TENSOR:
                sums.append((earlier, value - first, kind))
            else:
                size = array_type(*kind).nbytes
                fresh = kind, gradient.shape, gradient.stride(), size, gradient.dtype
                gradients.append((number, value - first, gradient.storage_offset(), fresh))
        values = {each[1] for each in (*sums, *gradients)}
        if {each - first for each in live if each >= first} != values:
            raise _Unrepeatable
        return sums, sorted(gradients, key=itemgetter(1))

    def learnt(self) -> _Replay:
        tape, (words, numbers, offsets, _) = self._tape, self._start
        recorded, pending = tape.counts()
        length = recorded - self._counts[0]
        if not length or pending - self._counts[1] != length or tape.detours != self._detours:
            raise _Unrepeatable
        program, _, all_offsets, live = tape.peek([])
        tokens, own_numbers = unpack(tape.tokens())[-length:], tape.numbers[numbers:]
        cells, made = tape.cells_met, tape.made_bytes - self._made
        results = self._results(set(live))
        # Another thread may have cut the tape while it was being read.
        if tape.counts() != (recorded, pending):
            raise _Unrepeatable
        nodes = self._nodes(program[words:], length, cells)
        template: list[int] = []
        ends = []
        for node in nodes:
            template += node.plan.id, *node.operands
            value, word, offset, _ = node.end
            ends.append((len(template), word, offset, value))
        shifts = self._offsets(nodes, all_offsets[offsets:])
        seconds = client.planning_backend().seconds_for([node.plan for node in nodes])
        # As a bundle, it keeps its plans known.
        known_plans.setdefault(self._key, Bundle(self._key, nodes, 0))
        checked = [replace(node, plan=node.plan.with_checks or node.plan) for node in nodes]
        checks, _ = tracked_in(Bundle(self._key, checked, 0), ())
        reads = {FIRST_INPUT - each for node, _ in checks.nodes for each in node.operands}
        return _Replay(
            native.shim.Replay(
                template, tokens, own_numbers, ends, shifts, *results, made, seconds
            ),
            fingerprint((template, own_numbers, shifts, results)),
            own_numbers,
            checks,
            [tensor for tensor in reads if tensor >= 0],
            self._placement,
            [start for start, _ in self._layouts],
        )


class Replays:
    def __init__(self) -> None:
        self._known: dict[int, _Replay | None] = {}  # None for a graph that cannot be replayed
        self._sightings = Sightings()
        self._op_count = self._misses = 0

    def forget(self) -> None:
        for key in list(self._known):
            known_plans.pop(key, None)
        self._known.clear()
        self._op_count = 0

    def _walk(self, tapes: Sequence[Any], roots: Sequence[Any], gradients: Sequence[Any]) -> Any:
        self._misses += 1
        if (self._misses > _PATIENCE and self._misses % _SAMPLING) or is_autograd_observed():
            return None
        if not all(isinstance(each, torch.Tensor) for each in (*roots, *gradients)):
            return None
        walks = (native.shim.BackwardPass.of(tape, roots, gradients) for tape in tapes)
        return next(filter(None, [*walks]), None)

    def run(
        self,
        tapes: Sequence[Any],
        roots: Sequence[Any],
        gradients: Sequence[Any],
        keeps_graph: bool,
        run_engine: Callable[[], object],
    ) -> None:
        """Add to the gradient of every leaf, as `run_engine` would."""
        lesson = None
        if (walk := self._walk(tapes, roots, gradients)) is not None:
            key = walk.key
            if (replay := self._known.get(key)) is not None and not replay.fits(walk):
                lesson = None if replay.movable is None else _Lesson(walk.tape, walk)
            elif replay is not None:
                self._misses = 0
                if replay.passes_checks(walk) and walk.repeat(replay.native, keeps_graph):
                    counters.replays += 1
                    return
            elif self._sightings.is_repeat(key) and key not in self._known:
                lesson = _Lesson(walk.tape, walk)
            del walk
        run_engine()
        if lesson is not None:
            self._learn(key, lesson)

    def _learn(self, key: int, lesson: _Lesson) -> None:
        if self._op_count > _MOST_OPS:
            self.forget()
        known = self._known.get(key)
        try:
            replay = lesson.learnt()
        except _Unrepeatable:
            # A plan may have been made just now, or a cut have been due. So it gets another chance.
            if self._sightings.is_repeat((key, "failed")):
                self._known[key] = known and replace(known, movable=None)
                self._op_count += 1
            return
        if known is None:
            self._known[key] = replay
            self._op_count += len(replay.checks.bundle.nodes)
        elif known.movable is not None and replay.digest == known.digest:
            known.movable |= known.moved(replay.starts)
        else:
            known.movable = None


replays = Replays()
Recorder.on_forget.append(replays.forget)
