"""Divides a region into smaller ones, which are launched like any other."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from deferfuse.graph.plan import Plan
from deferfuse.graph.region import (
    FIRST_INPUT,
    UNINITIALIZED,
    WORD,
    Node,
    Region,
    encode,
    pack,
    unpack,
)
from deferfuse.runtime.plans import known_plans


class Op(NamedTuple):
    """A node or a part of one, numbered as in the whole region."""

    plan: Plan
    operands: Sequence[int]
    values: Sequence[int]
    words: Sequence[int]
    offsets: Sequence[int]
    line: int

    @classmethod
    def of(cls, node: Node) -> "Op":
        words = range(node.first_word, node.first_word + node.plan.word_count)
        return cls(node.plan, node.operands, node.values, words, node.offset_slots, node.first_line)


class Piece(NamedTuple):
    """Ops that run as one region. The other fields say where the whole region has its parts."""

    ops: Sequence[Op]
    fingerprint: bytes
    inputs: list[int]
    outputs: list[int]
    kept: set[int]  # the outputs, and the inputs that are needed afterwards
    consumed: list[int]  # the inputs to free. The region's own last until its end, unless updated
    words: list[int]
    offsets: list[int]
    lines: list[int]


def _piece(ops: Sequence[Op], needed_later: set[int]) -> Piece:
    numbers = {UNINITIALIZED: UNINITIALIZED}
    inputs: list[int] = []
    program: list[int] = []
    values, made = [value for op in ops for value in op.values], count()
    for op in ops:
        known_plans.setdefault(op.plan.id, op.plan)
        for operand in op.operands:
            if operand not in numbers:
                numbers[operand] = FIRST_INPUT - len(inputs)
                inputs.append(operand)
        program += op.plan.id, *map(numbers.__getitem__, op.operands)
        numbers.update(zip(op.values, made, strict=False))
    # Marking only what it updates makes it the same program, whoever else reads its inputs.
    updated = {op.operands[read] for op in ops for read in op.plan.replaces if read is not None}
    donors = [each in updated and each not in needed_later for each in inputs]
    return Piece(
        ops,
        encode(program, [value in needed_later for value in values], donors, len(ops)),
        inputs,
        [value for value in values if value in needed_later],
        needed_later.intersection((*inputs, *values)),
        [each for each in inputs if each not in needed_later and (each >= 0 or each in updated)],
        [word for op in ops for word in op.words],
        [slot for op in ops for slot in op.offsets],
        [op.line for op in ops if op.plan.checked],
    )


def split(runs: Iterable[Sequence[Op]], kept: Iterable[int]) -> list[Piece]:
    """A piece for each run of ops. The `kept` values and inputs outlast them all."""
    needed, pieces = set(kept), []
    for ops in reversed([run for run in runs if run]):
        pieces.append(_piece(ops, needed))
        needed.update(pieces[-1].inputs)
    return pieces[::-1]


def kept_by(region: Region, live: Iterable[int]) -> set[int]:
    """What must outlast a region's pieces: its live values, and the inputs that are still used."""
    flags = region.fingerprint[-WORD - len(region.inputs) : -WORD]
    return {FIRST_INPUT - index for index, is_consumed in enumerate(flags) if not is_consumed} | {
        *live
    }


class Division:
    """A region that runs in pieces, with the id that each of its values has meanwhile."""

    def __init__(self, region: Region, live: Sequence[int], ids: Iterator[int]) -> None:
        self.region, self._unused_ids = region, ids
        self.ids = {FIRST_INPUT - index: identity for index, identity in enumerate(region.inputs)}
        # For each id that the region has promised, the value that is to get it in the end.
        self.promised = dict(enumerate(live, region.first))
        self.stop = (
            len(region.replaced) // WORD
        )  # after a failure, the first value of the op at fault
        self.is_recovering = False
        self._numbers, self._offsets = unpack(region.numbers), unpack(region.offsets)

    def region_of(self, piece: Piece) -> Region:
        """Ask in the order of the launches, since this gives the piece's outputs their ids."""
        whole, ids, first = self.region, self.ids, next(self._unused_ids)
        region = Region(
            piece.fingerprint,
            tuple(map(ids.__getitem__, piece.inputs)),
            first,
            (),
            tuple(map(ids.__getitem__, piece.consumed)),
            pack([*map(self._numbers.__getitem__, piece.words)]),
            pack([*map(self._offsets.__getitem__, piece.offsets)]),
            tuple(map(whole.lines.__getitem__, piece.lines)),
        )
        ids.update(zip(piece.outputs, count(first)))
        return region
