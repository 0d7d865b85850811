"""The tape of a `defer_and_fuse` block. It is csrc/tape.h in Python, for CPU storages."""

import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from deferfuse.errors import user_line
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.plan import Slot, SlotKind
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Region, encode, pack, unpack
from deferfuse.graph.tokens import FIRST_CHECKPOINT, REACH, Cue
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.signature import Call, storage_id
from deferfuse.runtime.plans import line_number


@dataclass(slots=True, eq=False)
class Cell:
    """What the block knows of one CPU storage."""

    key: int
    storage: "weakref.ref[torch.UntypedStorage]"
    type: ArrayType
    value: int = 0  # its id in the runtime's table, or 0
    pending: int = -1  # its number among the region's values
    input: int = -1  # its number among the region's inputs
    touched: int = -REACH
    stale: bool = False  # the CPU's memory is behind the value
    fresh: bool = False  # the CPU's memory has never held anything
    exposed: bool = False  # NumPy or DLPack can reach the memory at any time


def _word(slot: Slot, values: Sequence[Any]) -> bytes:
    number = values[slot.argument] if slot.item < 0 else values[slot.argument][slot.item]
    number = number.item() if isinstance(number, torch.Tensor) else number
    if slot.kind is SlotKind.INTEGER:
        return struct.pack("Q", number % 2**64)
    return struct.pack("d", number.imag if slot.kind is SlotKind.IMAGINARY else number.real)


class HostTape:
    def __init__(self) -> None:
        self.cells: dict[int, Cell] = {}
        self._dead: list[Cell] = []
        self._dropped: list[int] = []
        self._recorded = 0
        self._begin_region()

    def _begin_region(self) -> None:
        self._program: list[int] = []
        self._numbers: list[bytes] = []
        self._offsets: list[int] = []
        self._lines: list[int] = []
        self._tokens: list[int] = []
        self._inputs: list[int] = []
        self._value_cells: list[Cell | None] = []
        self._input_cells: list[Cell | None] = []
        self._after_backward = False
        self.follow(b"", FIRST_CHECKPOINT)

    def find(self, tensor: torch.Tensor) -> Cell | None:
        # A dead storage's id may have gone to a new one.
        if self._dead:
            self.sweep()
        return self.cells.get(storage_id(tensor))

    def watch(self, tensor: torch.Tensor, kind: ArrayType) -> Cell:
        self.sweep()
        key, cells, dead = storage_id(tensor), self.cells, self._dead

        def bury(reference: object) -> None:
            # This runs on any thread, at any allocation, so it only queues the cell.
            if key in cells:
                dead.append(cells[key])

        cell = cells[key] = Cell(key, weakref.ref(tensor.untyped_storage(), bury), kind)
        return cell

    def sweep(self) -> None:
        while self._dead:
            self.forget(self._dead.pop())

    def forget(self, cell: Cell) -> None:
        self.release(cell)
        if self.cells.get(cell.key) is cell:
            del self.cells[cell.key]

    def release(self, cell: Cell) -> None:
        if cell.pending >= 0:
            self._value_cells[cell.pending] = None
        elif cell.input >= 0:
            self._input_cells[cell.input] = None
        elif cell.value:
            self._dropped.append(cell.value)
        cell.value, cell.pending, cell.input = 0, -1, -1

    def _read(self, cell: Cell) -> int:
        if cell.pending >= 0:
            return cell.pending
        if not cell.value:
            return UNINITIALIZED
        if cell.input < 0:
            cell.input = len(self._inputs)
            self._inputs.append(cell.value)
            self._input_cells.append(cell)
        return FIRST_INPUT - cell.input

    def token(self, made: CallPlan, operands: Sequence[Cell], autograd: bool) -> int:
        distances = [min(self._recorded - cell.touched, REACH) for cell in operands]
        return hash((made.plan.id, *distances)) & ~1 | autograd

    def cue(self, token: int, starts_forward: bool) -> Cue | None:
        if self._after_backward and starts_forward:
            return Cue.NEW_STEP
        if not self._expected:
            return Cue.CHECKPOINT if len(self._tokens) >= self._checkpoint else None
        if self._matched >= len(self._expected):
            return Cue.ARRIVED
        return None if self._expected[self._matched] == token else Cue.DIVERGED

    def append(
        self,
        call: Call,
        made: CallPlan,
        operands: list[Cell],
        fresh: list[Cell],
        token: int,
        backward: bool,
    ) -> None:
        plan = made.plan
        numbers = [_word(slot, call.values) for slot in plan.slots]
        offsets = [int(call.tensors[index].storage_offset()) for index in made.offsets]
        lines = [line_number(user_line())] if plan.checked else []
        self._program += [plan.id, *(self._read(operands[index]) for index in plan.reads)]
        self._tokens.append(token)
        self._numbers += numbers
        self._offsets += offsets
        self._lines += lines
        for cell, kind in zip(
            [operands[index] for index in plan.writes] + fresh, plan.result_types, strict=True
        ):
            self.release(cell)
            cell.type, cell.pending, cell.stale = kind, len(self._value_cells), True
            self._value_cells.append(cell)
        for cell in operands + fresh:
            cell.touched = self._recorded
        self._after_backward |= backward
        self._recorded += 1
        self._matched += 1

    def cut(self, region_type: type[Region], queue: list[Region], first: int, /) -> bool:
        self.sweep()
        if not self._tokens:
            return False
        live = [cell is not None for cell in self._value_cells]
        consumed = [cell is None for cell in self._input_cells]
        region = region_type(
            encode(self._program, live, consumed, len(self._tokens)),
            tuple(self._inputs),
            first,
            tuple(self.collect()),
            tuple(identity for identity, flag in zip(self._inputs, consumed, strict=True) if flag),
            b"".join(self._numbers),
            pack(self._offsets),
            tuple(self._lines),
        )
        for identity, cell in enumerate(filter(None, self._value_cells), first):
            cell.value, cell.pending = identity, -1
        for cell in filter(None, self._input_cells):
            cell.input = -1
        queue.append(region)
        self._begin_region()
        return True

    def counts(self) -> tuple[int, int]:
        return self._recorded, len(self._tokens)

    def collect(self) -> Sequence[int]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def tokens(self) -> bytes:
        return pack(self._tokens)

    def follow(self, tokens: bytes, checkpoint: int, /) -> None:
        self._expected, self._matched, self._checkpoint = unpack(tokens), 0, checkpoint

    def peek(
        self, tensors: Sequence[torch.Tensor], /
    ) -> tuple[list[int], int, list[int], list[int]]:
        self.sweep()
        cells = [self.find(tensor) for tensor in tensors] or [*filter(None, self._value_cells)]
        values = [-1 if cell is None else cell.pending for cell in cells]
        return list(self._program), len(self._tokens), list(self._offsets), values
