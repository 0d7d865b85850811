"""Runs a region as several smaller ones."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, WORD, Graph, Node, Region, encode
from deferfuse.runtime.values import ValueTable


class Piece(NamedTuple):
    """Consecutive nodes. Operands and values are numbered as in the whole region."""

    nodes: Sequence[Node]
    fingerprint: bytes
    inputs: list[int]
    outputs: list[int]
    consumed: list[int]

    def region(self, whole: Region, ids: dict[int, int], first: int) -> Region:
        start = self.nodes[0]
        _, words, offsets, lines = self.nodes[-1].end
        return Region(
            self.fingerprint,
            tuple(ids[operand] for operand in self.inputs),
            first,
            (),
            tuple(ids[operand] for operand in self.consumed),
            whole.numbers[WORD * start.first_word : WORD * words],
            whole.offsets[WORD * start.first_offset : WORD * offsets],
            whole.lines[start.first_line : lines],
        )


def _piece(nodes: Sequence[Node], needed_later: set[int], donors: Collection[int]) -> Piece:
    start = nodes[0].first_value
    inputs: dict[int, int] = {}
    words = []
    for node in nodes:
        words.append(node.plan.id)
        for operand in node.operands:
            if operand >= start:
                words.append(operand - start)
            elif operand == UNINITIALIZED:
                words.append(operand)
            else:
                words.append(inputs.setdefault(operand, FIRST_INPUT - len(inputs)))
    values = range(start, nodes[-1].values.stop)
    spent = [each not in needed_later and (each >= 0 or each in donors) for each in inputs]
    return Piece(
        nodes,
        encode(words, [value in needed_later for value in values], spent, len(nodes)),
        list(inputs),
        [value for value in values if value in needed_later],
        [operand for operand, is_spent in zip(inputs, spent, strict=True) if is_spent],
    )


def split(
    runs: Iterable[Sequence[Node]], live: Iterable[int], donors: Collection[int]
) -> list[Piece]:
    """A piece for each run of nodes. Of the region's inputs, only `donors` may be overwritten."""
    needed, pieces = set(live), []
    for nodes in reversed(list(runs)):
        pieces.append(_piece(nodes, needed, donors))
        needed.update(pieces[-1].inputs)
    return pieces[::-1]


def run_pieces(
    values: ValueTable,
    whole: Region,
    graph: Graph,
    pieces: Iterable[Piece],
    run: Callable[[Piece, Region], None],
) -> None:
    """The results get their ids last, so without donors this may be interrupted and repeated."""
    ids = {FIRST_INPUT - index: identity for index, identity in enumerate(whole.inputs)}
    made: list[int] = []
    values.release(whole.dropped)
    try:
        for piece in pieces:
            region = piece.region(whole, ids, next(values.ids))
            results = range(region.first, region.first + len(piece.outputs))
            made += results
            ids.update(zip(piece.outputs, results, strict=True))
            run(piece, region)
        values.errors.settle()
        for identity, value in enumerate(graph.live, whole.first):
            values.rename(ids[value], identity)
    finally:
        values.release(made)
