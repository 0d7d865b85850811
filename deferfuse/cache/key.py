"""The three-part key of an executable."""

from typing import NamedTuple

from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED


class CacheKey(NamedTuple):
    shapeless: int  # ops, wiring, dtypes, static arguments, outputs, donations
    dimensions: int  # sizes, strides, offsets, size arguments
    options: int  # compiler options, the chip, versions

    def __str__(self) -> str:
        return "-".join(f"{part % 2**64:016x}" for part in self)


def wiring(program: Program) -> tuple[object, ...]:
    """Operands and outputs, numbered as if no dead op had been recorded."""
    renumbered = {operand: FIRST_INPUT - index for index, operand in enumerate(program.inputs)}
    renumbered[UNINITIALIZED] = UNINITIALIZED
    values = (value for node in program.nodes for value in node.values)
    renumbered.update((value, index) for index, value in enumerate(values))
    operands = [[renumbered[operand] for operand in node.operands] for node in program.nodes]
    outputs = [renumbered[value] for value in program.outputs]
    return (
        operands,
        outputs,
        [renumbered[each] for each in program.outputs if each in program.state],
    )


def key_of(program: Program, options: int) -> CacheKey:
    templates = [node.plan.template for node in program.nodes]
    dimensions = [(node.plan.dimensions, program.offsets_of(node)) for node in program.nodes]
    # Which output reuses a donor depends on sizes, so that pairing is one of the dimensions.
    return CacheKey(
        fingerprint((templates, wiring(program), list(program.donations))),
        fingerprint((dimensions, list(program.donations.values()))),
        fingerprint((options, program.options)) if program.options else options,
    )
