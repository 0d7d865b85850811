"""Says in words why one program is not another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Constant, Number, Plan, Size
from deferfuse.graph.program import Program
from deferfuse.graph.region import Node

_SIZES = "Pad or bucket the sizes, so that the same few shapes come back."
_STATIC = "Keep that argument and the dtypes fixed, or pass the changing number as a tensor."
_STRUCTURE = "Run the same ops in each step, and read values at the same places."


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
        return f"a shape went from {old.shape} to {new.shape}", _SIZES
    for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
        if before != after:
            return f"dimension {axis} went from {before} to {after}", _SIZES
    if isinstance(old, View) and isinstance(new, View) and old.strides != new.strides:
        return f"the strides went from {old.strides} to {new.strides}", _SIZES
    return None


def _between_plans(old: Plan, new: Plan) -> Difference:
    for before, after in zip_longest(_parts(old), _parts(new)):
        if isinstance(before, ArrayType | View) and isinstance(after, ArrayType | View):
            if (change := _between_arrays(before, after)) is not None:
                return _at(new, *change)
        elif _shown(before) != _shown(after):
            noun, cure = ("a size", _SIZES) if isinstance(after, Size) else ("an argument", _STATIC)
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


def _between(old: Program, new: Program) -> Difference:
    names = [[node.plan.name for node in program.nodes] for program in (old, new)]
    for index, (before, after) in enumerate(zip_longest(*names)):
        if before != after:
            plan = new.nodes[min(index, len(new.nodes) - 1)].plan
            count = f"{len(old.nodes)} ops became {len(new.nodes)}"
            change = count if None in (before, after) else f"op {index} was {before}"
            return _at(plan, change, _STRUCTURE)
    pairs = list(zip(old.nodes, new.nodes, strict=True))
    for first, second in pairs:
        if not _is_same(first, second):
            return _between_plans(first.plan, second.plan)
    for first, second in pairs:
        if old.offsets_of(first) != new.offsets_of(second):
            return _at(second.plan, "a slice's offset moved, and is an input from now on,", None)
    if old.options != new.options:
        return Difference(
            f"the compiler options went from {dict(old.options)} to {dict(new.options)}"
        )
    if len(old.outputs) != len(new.outputs):
        return Difference(f"{len(new.outputs)} results were still in use, not {len(old.outputs)}")
    if len(old.donations) != len(new.donations):
        return Difference(f"{len(new.donations)} inputs could be donated, not {len(old.donations)}")
    return Difference("the same ops were wired to other values")


def difference_from_nearest(program: Program, earlier: Iterable[Program]) -> Difference:
    """`earlier` is newest first, and the newest wins a tie."""
    scored = [(_likeness(each, program), each) for each in earlier if _is_comparable(each, program)]
    if scored:
        (shared, _, _), nearest = max(scored, key=lambda pair: pair[0])
        if 2 * shared > len(program.nodes):
            return _between(nearest, program)
    return Difference("a new graph")


def _is_comparable(old: Program, new: Program) -> bool:
    shorter, longer = sorted((len(old.nodes), len(new.nodes)))
    return longer < 2 * shorter
