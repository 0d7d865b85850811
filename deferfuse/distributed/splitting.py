"""Splits a region into its collectives, each alone, and the stretches of compute between them."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, WORD, Graph, Node, Region, encode
from deferfuse.runtime.launcher import launcher


class Piece(NamedTuple):
    """Operands and values are numbered as in the whole region."""

    fingerprint: bytes
    inputs: list[int]
    outputs: list[int]
    consumed: list[int]
    numbers: slice
    offsets: slice
    lines: slice


def is_collective(node: Node) -> bool:
    return node.plan.has_effect and any("ranks" in step.keywords for step in node.plan.steps)


def _piece(nodes: Sequence[Node], needed_later: set[int], graph: Graph) -> Piece:
    first, last = nodes[0], nodes[-1]
    inputs: dict[int, int] = {}
    words = []
    for node in nodes:
        words.append(node.plan.id)
        for operand in node.operands:
            if operand >= first.first_value:
                words.append(operand - first.first_value)
            elif operand == UNINITIALIZED:
                words.append(operand)
            else:
                words.append(inputs.setdefault(operand, FIRST_INPUT - len(inputs)))
    values = range(first.first_value, last.values.stop)
    spent = [each not in needed_later and (each >= 0 or each in graph.consumed) for each in inputs]
    return Piece(
        encode(words, [value in needed_later for value in values], spent, len(nodes)),
        list(inputs),
        [value for value in values if value in needed_later],
        [operand for operand, is_spent in zip(inputs, spent, strict=True) if is_spent],
        slice(WORD * first.first_word, WORD * (last.first_word + last.plan.word_count)),
        slice(WORD * first.first_offset, WORD * last.offset_slots.stop),
        slice(first.first_line, last.first_line + last.plan.checked),
    )


def split(graph: Graph) -> list[Piece]:
    runs = groupby(graph.nodes, lambda node: id(node) if is_collective(node) else None)
    needed, pieces = set(graph.live), []
    for nodes in reversed([list(run) for _, run in runs]):
        pieces.append(_piece(nodes, needed, graph))
        needed.update(pieces[-1].inputs)
    return pieces[::-1]


def run_pieces(
    whole: Region, graph: Graph, pieces: Sequence[Piece], run: Callable[[Region], None]
) -> None:
    ids = {FIRST_INPUT - index: identity for index, identity in enumerate(whole.inputs)}
    made: list[int] = []
    launcher.release(whole.dropped)
    try:
        for piece in pieces:
            first = next(launcher.ids)
            results = range(first, first + len(piece.outputs))
            made += results
            run(
                Region(
                    piece.fingerprint,
                    tuple(ids[operand] for operand in piece.inputs),
                    first,
                    (),
                    tuple(ids[operand] for operand in piece.consumed),
                    whole.numbers[piece.numbers],
                    whole.offsets[piece.offsets],
                    whole.lines[piece.lines],
                )
            )
            ids.update(zip(piece.outputs, results, strict=True))
        launcher.ledger.settle()
        for identity, value in enumerate(graph.live, whole.first):
            rename(ids[value], identity)
    finally:
        launcher.release(made)


def rename(old: int, new: int) -> None:
    """Give a value another id. The ledger must be settled."""
    tables: list[Any] = [launcher.buffers, launcher.padded, launcher.meter.sizes]
    tables.append(launcher.ledger.failed)
    for table in tables:
        if old in table:
            table[new] = table.pop(old)
