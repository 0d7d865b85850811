"""Which of a program's inputs and outputs share a buffer: an optimizer's small tensors."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.program import Program

_FEWEST_MEMBERS = 16


@dataclass(frozen=True)
class PackLayout:
    """Inputs, and the outputs that replace them, by position. Each side is one vector."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: tuple[ArrayType, ...]

    @property
    def type(self) -> ArrayType:
        return ArrayType((sum(each.size for each in self.types),), self.types[0].dtype)


class Packing:
    """An executable takes the packs and then the other inputs, and its results are alike."""

    def __init__(self, program: Program, ancestors: Mapping[int, int], largest: int) -> None:
        """`ancestors` has the input that each update began from. `largest` is in elements."""
        self._program = program
        self.input_count, self.output_count = len(program.inputs), len(program.outputs)
        inputs = {operand: at for at, operand in enumerate(program.inputs)}
        makers = {value: at for at, node in enumerate(program.nodes) for value in node.values}
        # Those that one op updates stay together, so a foreach op finds its list as one vector.
        groups: dict[Hashable, list[tuple[int, int, ArrayType]]] = defaultdict(list)
        for at, (value, kind) in enumerate(program.outputs.items()):
            operand = ancestors.get(value, 0) if value in program.state else 0
            if program.inputs.get(operand) == kind and 0 < kind.size <= largest:
                groups[makers[value], kind.dtype].append((inputs[operand], at, kind))
        self.packs = [
            PackLayout(*zip(*members, strict=True))
            for members in groups.values()
            if len(members) >= _FEWEST_MEMBERS and len(program.nodes) > 1 and not program.has_effect
        ]
        packed_in = {at for each in self.packs for at in each.inputs}
        packed_out = {at for each in self.packs for at in each.outputs}
        self.plain_inputs = [at for at in range(self.input_count) if at not in packed_in]
        self.plain_outputs = [at for at in range(self.output_count) if at not in packed_out]

    @property
    def argument_types(self) -> list[ArrayType]:
        types = self._program.argument_types
        plain = [types[at] for at in self.plain_inputs]
        return [*(each.type for each in self.packs), *plain, *types[self.input_count :]]

    @property
    def result_types(self) -> list[ArrayType]:
        types = list(self._program.outputs.values())
        return [*(each.type for each in self.packs), *(types[at] for at in self.plain_outputs)]

    @property
    def donations(self) -> dict[int, int]:
        """The result that reuses each donated argument."""
        donated, first = self._program.donations, len(self.packs)
        results = {output: at for at, output in enumerate(self.plain_outputs, first)}
        whole = (at for at, each in enumerate(self.packs) if donated.keys() >= set(each.inputs))
        return {at: at for at in whole} | {
            at: results[donated[position]]
            for at, position in enumerate(self.plain_inputs, first)
            if donated.get(position) in results
        }
