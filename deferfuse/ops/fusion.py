"""Which of a program's results are kept out of their readers' kernels."""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from deferfuse.graph.arrays import View
from deferfuse.graph.program import Program
from deferfuse.graph.region import Node
from deferfuse.ops.registry import OpSpec

# Storing an element and loading it again costs about as much as this many ops.
_OPS_PER_STORE = 8
# An op that reads this many times as much as it makes is a reduction, which XLA never repeats.
_REDUCING = 4
# How often an op that `rereads`, such as a pool, is taken to read each element.
_REREADS = 10
# Reading across the rows loads each line of memory again and again.
_TRANSPOSED_READS = 2


def _lone_specs(program: Program) -> Iterator[tuple[Node, OpSpec]]:
    nodes = (node for node in program.nodes if len(node.plan.steps) == 1)
    return ((node, cast(OpSpec, node.plan.steps[0].rule)) for node in nodes)


def _updates_read_later(program: Program) -> set[int]:
    """Results that take a donated buffer and that later ops read, such as Adam's moments.

    XLA's CPU backend would compute them again for each reader, from a copy of the old buffer.
    """
    outputs = list(program.outputs)
    read = {operand for node in program.nodes for operand in node.operands}
    return read & {outputs[position] for position in program.donations.values()}


def ends_of_chains(program: Program, longest: float) -> set[int]:
    """Results that end a chain of `longest` elementwise ops, each of which reads the one before."""
    depths: dict[int, int] = {}
    for node in (node for node, spec in _lone_specs(program) if spec.fuses):
        earlier = (depths.get(operand, 0) % longest for operand in node.operands)
        depths |= dict.fromkeys(node.values, int(max(earlier, default=0)) + 1)
    return {value for value, depth in depths.items() if depth == longest}


def _is_repeatable(node: Node) -> bool:
    """Whether XLA may compute its elements anew wherever they are read."""
    plan = node.plan
    made = sum(each.size for each in plan.result_types)
    read = max((view.type.size for step in plan.steps for view in step.sources()), default=0)
    return not plan.multiplies and not plan.has_effect and read < _REDUCING * made


def _is_transposed(source: View, result: View | None) -> bool:
    pairs = zip(source.strides, result.strides if result else (), source.shape, strict=False)
    return any(written == 1 < min(read, size) for read, written, size in pairs)


def _reads_of(node: Node) -> Iterator[tuple[int, float]]:
    """Each operand, with how often its elements are read at other places than the result's own."""
    plan = node.plan
    operands = dict(zip(plan.reads, node.operands, strict=True))
    for step in plan.steps:
        for view in (each for each in step.sources() if each.storage in operands):
            base, spec = plan.storages[view.storage], cast(OpSpec, step.rule)
            times = min(view.type.size / max(base.size, 1), 1) * (_REREADS if spec.rereads else 1)
            is_aligned = all(each and each.strides == view.strides for each in step.destinations)
            if spec.fuses and not spec.only_copies and _is_transposed(view, step.destinations[0]):
                times *= _TRANSPOSED_READS
            yield (
                operands[view.storage],
                0 if spec.fuses and is_aligned and view.covers(base) else times,
            )


def _kernels_of(program: Program) -> dict[int, set[int]]:
    """For each value, the kernels that need it, each named by a value that it makes."""
    kernels = defaultdict(set, {value: {value} for value in program.outputs})
    for node in reversed(program.nodes):
        later = set().union(*(kernels[value] for value in node.values))
        if len(later) > 1 or not _is_repeatable(node):
            needed = [value for value in node.values if kernels[value]]
            later = set(needed[:1] if node.plan.has_items else needed)
        for operand in node.operands:
            kernels[operand] |= later
    return kernels


def _read_at_many_places(program: Program) -> set[int]:
    """Results that XLA's CPU backend would compute again and again: a stencil's fields for each
    neighbour, and a recurrence's state or a residual stream, from its start, in each kernel."""
    reads = [(node, [*_reads_of(node)]) for node in program.nodes if _is_repeatable(node)]
    pairs, kernels = [pair for _, each in reads for pair in each], _kernels_of(program)
    times = defaultdict(float, {operand: 1.0 for operand, away in pairs if not away})
    for operand, away in pairs:
        times[operand] += away
    times.update({operand: max(times[operand], len(kernels[operand])) for operand, _ in pairs})
    ops: dict[int, int] = {}  # for one element of each result that is not stored
    stored = set()
    for node, operands in reads:
        count = sum(ops.get(operand, 0) for operand, _ in operands) // len(node.values)
        # An op with several results, such as a recurrent cell, has much arithmetic of its own.
        count += 1 if node.plan.has_items or len(node.values) == 1 else _OPS_PER_STORE + 1
        is_costly = any(away > 1 for _, away in operands)
        for value in node.values:
            repeated = (times[value] - 1) * count
            if repeated > _OPS_PER_STORE or (is_costly and times[value]):
                stored.add(value)
            else:
                ops[value] = min(count, _OPS_PER_STORE**2)
    return stored


def shared_results(program: Program) -> set[int]:
    """Those for `Backend.computed_once`."""
    return _updates_read_later(program) | _read_at_many_places(program)
