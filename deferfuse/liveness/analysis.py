"""Dead-op removal and donation."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, Node


class Wired(Protocol):
    @property
    def plan(self) -> Plan: ...
    @property
    def operands(self) -> Sequence[int]: ...
    @property
    def values(self) -> Sequence[int]: ...


AnyWired = TypeVar("AnyWired", bound=Wired)


def needed_nodes(nodes: Sequence[AnyWired], live: Collection[int]) -> list[AnyWired]:
    """The nodes that a live value, a side effect or a check depends on, in their order."""
    needed = set(live)
    kept = []
    for node in reversed(nodes):
        if node.plan.has_effect or node.plan.checked or not needed.isdisjoint(node.values):
            kept.append(node)
            needed.update(node.operands)
    return kept[::-1]


def ancestors_in(nodes: Sequence[Wired]) -> dict[int, int]:
    """For each value that updates another in place, the operand that began the chain of updates."""
    ancestors: dict[int, int] = {}
    for node in nodes:
        for value, replaced in zip(node.values, node.plan.replaces, strict=True):
            if replaced is not None:
                ancestors[value] = ancestors.get(node.operands[replaced], node.operands[replaced])
    return ancestors


def _pair_donations(
    donors: dict[int, ArrayType], outputs: dict[int, ArrayType], ancestors: dict[int, int]
) -> dict[int, int]:
    """Give each output at most one donor of its type."""
    pairs = {}
    # An update in place gets its own storage's buffer. Any other would cost XLA a copy.
    for value, output in outputs.items():
        if value in ancestors and donors.get(ancestors[value]) == output:
            pairs[ancestors[value]] = value
    spare: dict[ArrayType, deque[int]] = defaultdict(deque)
    for operand, donor in donors.items():
        if operand not in pairs:
            spare[donor].append(operand)
    served = set(pairs.values())
    for value, output in outputs.items():
        if value not in served and spare[output]:
            pairs[spare[output].popleft()] = value
    return pairs


def donations_between(
    nodes: Sequence[Node],
    inputs: dict[int, ArrayType],
    outputs: dict[int, ArrayType],
    consumed: Collection[int],
) -> dict[int, int]:
    """The output, by position, that reuses each `consumed` input, by position."""
    donors = {
        operand: donor for operand, donor in inputs.items() if operand in consumed and donor.size
    }
    pairs = _pair_donations(donors, outputs, ancestors_in(nodes))
    output_position = {value: position for position, value in enumerate(outputs)}
    return {
        position: output_position[pairs[operand]]
        for position, operand in enumerate(inputs)
        if operand in pairs
    }


def analyze(
    nodes: Sequence[Node], live: Collection[int], consumed: Collection[int], offsets: list[int]
) -> Program:
    """Return the program that computes the `live` values and may overwrite `consumed` inputs."""
    live = set(live)
    kept = needed_nodes(nodes, live)
    inputs: dict[int, ArrayType] = {}
    outputs: dict[int, ArrayType] = {}
    for node in kept:
        plan = node.plan
        for operand, storage in zip(node.operands, plan.reads, strict=True):
            if operand <= FIRST_INPUT:
                inputs.setdefault(operand, plan.storages[storage])
        for value, result in zip(node.values, plan.result_types, strict=True):
            if value in live:
                outputs[value] = result
    donations = donations_between(kept, inputs, outputs, consumed)
    word_count = nodes[-1].first_word + nodes[-1].plan.word_count if nodes else 0
    return Program(kept, inputs, outputs, donations, offsets, word_count)
