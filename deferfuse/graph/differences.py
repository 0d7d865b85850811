"""Says in words why one program is not another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from deferfuse.errors import BACKWARD
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Constant, Number, Plan, Size
from deferfuse.graph.program import Program
from deferfuse.graph.region import Node

SIZES = "Pad or bucket the sizes, so that the same few shapes come back."
_STATIC = "Keep that argument and the dtypes fixed, or pass the changing number as a tensor."
STRUCTURE = "Run the same ops in each step, and read values at the same places."
_LAYOUT = "Give that tensor the same layout in each step, as `contiguous()` does."
_GRADIENTS = "Give the same parameters a gradient in each step; `zero_grad(False)` keeps them."
_PATH = "another path through the code"


@dataclass(frozen=True)
class Difference:
    text: str
    line: str | None = None  # to blame
    cure: str | None = None


def _at(plan: Plan, change: str, cure: str | None) -> Difference:
    return Difference(f"{change} at {plan.line}, in {plan.name}", plan.line, cure)


def _parts(plan: Plan) -> Iterator[Any]:
    """The storages that the plan reads, which have the user's shapes, then its arguments."""
    yield from (plan.storages[storage] for storage in plan.reads)
    for step in plan.steps:
        for argument in (*step.arguments, *step.keywords.values(), *step.destinations):
            yield from argument if isinstance(argument, list) else (argument,)


def _shown(part: Any) -> str:
    if isinstance(part, Constant) and part.type.size == 1:
        return str(np.frombuffer(part.data, part.type.dtype)[0])
    names = {Number: "a number", View: "a tensor", ArrayType: "a tensor", Constant: "a constant"}
    return names.get(type(part)) or repr(part.value if isinstance(part, Size) else part)


def _between_arrays(old: ArrayType | View, new: ArrayType | View) -> tuple[str, str] | None:
    if old.dtype != new.dtype:
        return f"a dtype went from {old.dtype.name} to {new.dtype.name}", _STATIC
    if len(old.shape) != len(new.shape):
        return f"a shape went from {old.shape} to {new.shape}", SIZES
    for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
        if before != after:
            return f"dimension {axis} went from {before} to {after}", SIZES
    if isinstance(old, View) and isinstance(new, View) and old.strides != new.strides:
        return f"the strides went from {old.strides} to {new.strides}", _LAYOUT
    return None


def _shapes(plan: Plan) -> list[Any]:
    return [part.shape for part in _parts(plan) if isinstance(part, ArrayType | View)]


def _tensor_count(plan: Plan) -> int:
    return sum(len(step.sources()) for step in plan.steps)


def _between_plans(old: Plan, new: Plan) -> Difference:
    counts = _tensor_count(old), _tensor_count(new)
    is_one_call = all(len({step.rule.name for step in each.steps}) == 1 for each in (old, new))
    if is_one_call and counts[0] != counts[1]:
        return _at(new, f"{counts[0]} tensors became {counts[1]}", STRUCTURE)
    if is_one_call and len(old.reads) != len(new.reads):
        return _at(new, "other tensors shared their memory", STRUCTURE)
    for before, after in zip_longest(_parts(old), _parts(new)):
        if isinstance(before, ArrayType | View) and isinstance(after, ArrayType | View):
            if (change := _between_arrays(before, after)) is not None:
                return _at(new, *change)
        elif _shown(before) != _shown(after):
            # A shift or a diagonal has the type of a size too.
            is_size = isinstance(after, Size) and _shapes(old) != _shapes(new)
            noun, cure = ("a size", SIZES) if is_size else ("an argument", _STATIC)
            return _at(new, f"{noun} went from {_shown(before)} to {_shown(after)}", cure)
    return _at(new, "the arguments changed", _STATIC)


def _is_same(old: Node, new: Node) -> bool:
    return (old.plan.template, old.plan.dimensions) == (new.plan.template, new.plan.dimensions)


def _likeness(old: Program, new: Program) -> tuple[int, bool, int]:
    """How many ops the programs share at their two ends, then how closely."""
    shortest = min(len(old.nodes), len(new.nodes))

    def shared(pairs: Iterable[tuple[Node, Node]]) -> int:
        return next(
            (count for count, (a, b) in enumerate(pairs) if a.plan.name != b.plan.name), shortest
        )

    pairs = list(zip(old.nodes, new.nodes, strict=False))
    ends = shared(pairs) + shared(zip(old.nodes[::-1], new.nodes[::-1], strict=False))
    closeness = sum(
        _is_same(a, b) + (a.plan.template == b.plan.template) + (a.plan.line == b.plan.line)
        for a, b in pairs
    )
    return min(ends, shortest), len(old.nodes) == len(new.nodes), closeness


def _first_update(program: Program) -> Plan | None:
    """The first op that updates a list of tensors in place, as an optimizer's do."""
    for plan in (node.plan for node in program.nodes if len(node.plan.writes) > 1):
        if len(plan.steps) > 1 or any(isinstance(each, list) for each in plan.steps[0].arguments):
            return plan
    return None


def _between_updates(old: Program, new: Program) -> Difference | None:
    before, after = _first_update(old), _first_update(new)
    if before is None or after is None or before.name != after.name:
        return None
    if [each.shape for each in before.result_types] == [each.shape for each in after.result_types]:
        return None
    counts = len(before.writes), len(after.writes)
    which = "other tensors" if counts[0] == counts[1] else f"{counts[1]} tensors, not {counts[0]},"
    return _at(after, f"another set of gradients: {which} were updated", _GRADIENTS)


def _between_paths(old: Program, new: Program) -> Difference | None:
    names = [[node.plan.name for node in program.nodes] for program in (old, new)]
    for index, (before, after) in enumerate(zip_longest(*names)):
        if before != after:
            plan = new.nodes[min(index, len(new.nodes) - 1)].plan
            if None in (before, after):
                count = f"{len(old.nodes)} ops became {len(new.nodes)}"
                return _at(plan, f"{_PATH}, or a cut at another place: {count}", STRUCTURE)
            return _at(plan, f"{_PATH}: {after} ran in place of {before}", STRUCTURE)
    return None


def _are_layers(first: Plan, second: Plan, programs: Sequence[Program]) -> bool:
    """Whether one program has run both. Then they are two layers, and not one at two sizes."""
    ids = {first.id, second.id}
    return any(ids <= {node.plan.id for node in program.nodes} for program in programs)


def _between_ops(old: Program, new: Program, others: Sequence[Program]) -> Difference | None:
    for first, second in zip(old.nodes, new.nodes, strict=True):
        if not _is_same(first, second):
            change = _between_plans(first.plan, second.plan)
            if change.cure is SIZES and _are_layers(first.plan, second.plan, [new, *others]):
                return _at(second.plan, f"{_PATH}: a layer of other sizes ran", STRUCTURE)
            return change
    return None


def _sources(program: Program) -> dict[int, tuple[str, int, int]]:
    """Where each operand comes from, in terms that the dead ops of its region do not change."""
    sources = {value: ("an input", order, 0) for order, value in enumerate(program.inputs)}
    for index, node in enumerate(program.nodes):
        for order, value in enumerate(node.values):
            sources[value] = f"the result of op {index}, {node.plan.name}", index, order
    return sources


def _between_operands(old: Program, new: Program) -> Difference | None:
    earlier, later = _sources(old), _sources(new)
    for first, second in zip(old.nodes, new.nodes, strict=True):
        # An `out=` form is the same op, with the old value as one more operand.
        for operands in zip(first.operands, second.operands, strict=False):
            before, after = earlier.get(operands[0]), later.get(operands[1])
            if before != after:
                was, now = (each[0] if each else "unwritten memory" for each in (before, after))
                change = "another tensor" if was == now else f"{now}, in place of {was},"
                return _at(second.plan, f"an operand was {change}", STRUCTURE)
    for first, second in zip(old.nodes, new.nodes, strict=True):
        if old.offsets_of(first) != new.offsets_of(second):
            is_input = min(new.offsets_of(second)) < 0
            change = "a slice's offset moved" + ", and is an input from now on," * is_input
            return _at(second.plan, change, None)
    return None


def _between_edges(old: Program, new: Program) -> Difference:
    if old.options != new.options:
        return Difference(
            f"the compiler options went from {dict(old.options)} to {dict(new.options)}"
        )
    if len(old.outputs) != len(new.outputs):
        return Difference(f"{len(new.outputs)} results were still in use, not {len(old.outputs)}")
    if [*map(_sources(old).get, old.outputs)] != [*map(_sources(new).get, new.outputs)]:
        return Difference("other results were still in use")
    if len(old.donations) != len(new.donations):
        return Difference(f"{len(new.donations)} inputs could be donated, not {len(old.donations)}")
    if old.donations != new.donations:
        return Difference("other inputs could be donated")
    if old.bounds is not None and new.bounds is None:
        return Difference("these sizes had a padded executable, and now get their own")
    return Difference("these sizes had run before")


def _between(old: Program, new: Program, others: Sequence[Program]) -> Difference:
    path = _between_paths(old, new) or _between_ops(old, new, others)
    updates = _between_updates(old, new)
    if path is None:
        return _between_operands(old, new) or _between_edges(old, new)
    if updates is None:
        return path
    # A gradient that is missing changes the backward pass too, before the optimizer's turn.
    if path.line in (updates.line, BACKWARD):
        return updates
    return replace(path, text=f"{path.text}; {updates.text}")


def nearest_to(program: Program, earlier: Sequence[Program]) -> Program | None:
    """`earlier` is newest first, and the newest wins a tie."""
    scored = [(_likeness(each, program), each) for each in earlier if _is_comparable(each, program)]
    if scored:
        (shared, _, _), nearest = max(scored, key=lambda pair: pair[0])
        if 2 * shared > len(program.nodes):
            return nearest
    return None


def difference_from(nearest: Program | None, new: Program, others: Sequence[Program]) -> Difference:
    return Difference("a new graph") if nearest is None else _between(nearest, new, others)


def _is_comparable(old: Program, new: Program) -> bool:
    shorter, longer = sorted((len(old.nodes), len(new.nodes)))
    return longer < 2 * shorter
