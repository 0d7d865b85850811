"""A region: the ops recorded between two cuts, as a tape hands them over and as nodes.

Values of a region are numbered in the order that they are made. A node's operand is such a
number, UNINITIALIZED, or `FIRST_INPUT - n` for the region's input n.
"""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.plan import Plan

UNINITIALIZED = -1
FIRST_INPUT = -2
HOST_MEMORY = -2  # in `Region.replaced`
LIVE_STATE = 2  # among a fingerprint's flags: the value is live, and an optimizer's
WORD = 8
# The ids of one region: its live values, then results that no storage wants. Its loans begin half
# way, and the last is its flags.
ID_BLOCK = 2**24
FLAGS = ID_BLOCK - 1


@dataclass(slots=True, eq=False)
class Region:
    """All that a launch needs. The shim fills these fields, in this order."""

    # The program's words (each plan's id, then its operands), a byte for each value that says
    # whether it is live, a byte for each input that says whether it is consumed, the op count.
    fingerprint: bytes
    inputs: tuple[int, ...]  # ids of values
    first: int  # the live values have consecutive ids from here
    dropped: tuple[int, ...]  # ids that neither a storage nor this region needs
    consumed: tuple[int, ...]  # ids that only this region needs
    numbers: bytes  # a word for each slot and seed
    offsets: bytes  # a word for each offset slot
    lines: tuple[int, ...]  # the user's line of each checked op
    op_lines: tuple[int, ...] = ()  # that of each entry, or 0, while a profile is taken
    # A block's inputs that are host memory: the id, the address, and the shape with the dtype.
    loans: tuple[tuple[int, int, Any], ...] = ()
    # For each value, what its storage held before: an earlier value, minus the id of a launched
    # one, HOST_MEMORY in a block, or UNINITIALIZED.
    replaced: bytes = b""
    overwritten: tuple[int, ...] = ()  # ids that its ops replace without reading them
    made_bytes: int = 0  # of its new tensors
    updated_bytes: int = 0  # of the inputs that it updates in place
    collective: Any = None  # what launches the region, if other ranks must launch it too


class Declared(NamedTuple):
    """A size that varies in a compiled graph."""

    lengths: tuple[int, ...]  # in this call, and then in each variant
    bound: int | None


@dataclass(slots=True)
class Node:
    plan: Plan
    operands: tuple[int, ...]
    # Where its share of the region's values, numbers, offsets and lines begins.
    first_value: int
    first_word: int
    first_offset: int
    first_line: int
    # The ops of a bundle are not on the tape themselves. The first has the bundle's words there.
    tape_words: int | None = None
    # In a compiled graph with dynamic sizes: its plan and offsets at some other sizes.
    variants: tuple[tuple[Plan, Sequence[int]], ...] = ()
    declared: tuple[Declared, ...] = ()  # that graph's sizes

    @property
    def values(self) -> range:
        return range(self.first_value, self.first_value + len(self.plan.results))

    @property
    def offset_slots(self) -> range:
        return range(self.first_offset, self.first_offset + self.plan.offset_count)

    @property
    def end(self) -> tuple[int, int, int, int]:
        """Where the next node's values, numbers, offsets and lines begin."""
        plan = self.plan
        return (
            self.first_value + len(plan.results),
            self.first_word + plan.word_count,
            self.first_offset + plan.offset_count,
            self.first_line + plan.checked,
        )


@dataclass(frozen=True)
class Bundle:
    """The ops of a compiled graph, which a tape holds as one. Decoding takes them apart again.

    `nodes` are numbered as a region of their own, whose inputs are the bundle's operands.
    """

    id: int
    nodes: list[Node]
    operand_count: int
    _variants: dict[tuple[int, ...], "Bundle"] = field(default_factory=dict, compare=False)

    def checking(self, kept: Collection[Node]) -> "Bundle":
        """The same ops, of which only these nodes keep their checks."""
        values = tuple(node.first_value for node in kept)
        if len(values) == self.nodes[-1].end[3]:
            return self
        if values not in self._variants:
            nodes, line = [], 0
            for node in self.nodes:
                if node.first_value not in values:
                    others = [(plan.without_checks(), offsets) for plan, offsets in node.variants]
                    node = replace(node, plan=node.plan.without_checks(), variants=tuple(others))
                nodes.append(replace(node, first_line=line))
                line += node.plan.checked
            identity = fingerprint((self.id, values))
            self._variants[values] = Bundle(identity, nodes, self.operand_count)
        return self._variants[values]

    @cached_property
    def weight(self) -> int:
        return sum(node.plan.weight for node in self.nodes)

    @cached_property
    def plan_ids(self) -> frozenset[int]:
        return frozenset(node.plan.id for node in self.nodes)

    def placed(self, operands: Sequence[int], start: tuple[int, int, int, int]) -> list[Node]:
        """The nodes in a region, where the bundle's values, numbers, offsets and lines `start`."""
        value, word, offset, line = start

        def renumbered(operand: int) -> int:
            if operand == UNINITIALIZED:
                return operand
            return operand + value if operand >= 0 else operands[FIRST_INPUT - operand]

        nodes = [
            Node(
                node.plan,
                tuple(map(renumbered, node.operands)),
                node.first_value + value,
                node.first_word + word,
                node.first_offset + offset,
                node.first_line + line,
                tape_words=0,
                variants=node.variants,
                declared=node.declared,
            )
            for node in self.nodes
        ]
        nodes[0].tape_words = 1 + len(operands)
        return nodes


@dataclass
class Graph:
    """A region's fingerprint, decoded."""

    nodes: list[Node]
    live: list[int]  # the values that a storage points at
    consumed: set[int]  # the inputs, as operands, that no storage points at
    state: frozenset[int] = frozenset()  # the live values that are an optimizer's


def pack(words: Sequence[int]) -> bytes:
    return array("q", words).tobytes()


def unpack(data: bytes) -> list[int]:
    return array("q", data).tolist()


def encode(
    program: Sequence[int], live: Sequence[bool], consumed: Sequence[bool], count: int
) -> bytes:
    return pack(program) + bytes(live) + bytes(consumed) + pack([count])


def words_of(fingerprint: bytes) -> list[int]:
    """They begin with its program."""
    return unpack(fingerprint[: len(fingerprint) // WORD * WORD])


def op_count(fingerprint: bytes) -> int:
    return unpack(fingerprint[-WORD:])[0]


def decode_entries(
    program: Sequence[int], count: int, plans: Mapping[int, Plan | Bundle]
) -> list[list[Node]]:
    """The nodes of each of a tape's entries: one for an op, and many for a bundle."""
    entries = []
    position, start = 0, (0, 0, 0, 0)
    for _ in range(count):
        plan = plans[program[position]]
        width = plan.operand_count if isinstance(plan, Bundle) else len(plan.reads)
        operands = tuple(program[position + 1 : position + 1 + width])
        if isinstance(plan, Bundle):
            entries.append(plan.placed(operands, start))
        else:
            entries.append([Node(plan, operands, *start)])
        position += 1 + width
        start = entries[-1][-1].end
    return entries


def decode_nodes(
    program: Sequence[int], count: int, plans: Mapping[int, Plan | Bundle]
) -> list[Node]:
    return [node for entry in decode_entries(program, count, plans) for node in entry]


def program_length(nodes: Sequence[Node]) -> int:
    """The bytes at the start of a fingerprint that say what was recorded."""
    return WORD * sum(
        1 + len(node.operands) if node.tape_words is None else node.tape_words for node in nodes
    )


def decode(fingerprint: bytes, plans: Mapping[int, Plan | Bundle]) -> Graph:
    nodes = decode_nodes(words_of(fingerprint), op_count(fingerprint), plans)
    flags = fingerprint[program_length(nodes) : -WORD]
    value_count = nodes[-1].values.stop
    live = [value for value in range(value_count) if flags[value]]
    consumed = {FIRST_INPUT - index for index, flag in enumerate(flags[value_count:]) if flag}
    return Graph(
        nodes, live, consumed, frozenset(each for each in live if flags[each] == LIVE_STATE)
    )
