"""Runs a region that cannot run whole, so that only what depends on the bad op is lost."""

from typing import TYPE_CHECKING

from deferfuse.backends.pjrt.buffers import DeviceError
from deferfuse.errors import CompileError
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, WORD, Node, Region, encode
from deferfuse.runtime.pending_errors import Fault
from deferfuse.runtime.recipes import Recipe

if TYPE_CHECKING:
    from deferfuse.runtime.launcher import Launcher


def _region_of(node: Node, whole: Region, ids: dict[int, int], first: int) -> Region:
    plan = node.plan
    inputs = [ids[operand] for operand in node.operands if operand != UNINITIALIZED]
    operands = [
        each if each == UNINITIALIZED else FIRST_INPUT - inputs.index(ids[each])
        for each in node.operands
    ]
    return Region(
        encode([plan.id, *operands], [True] * len(plan.results), [False] * len(inputs), 1),
        tuple(inputs),
        first,
        (),
        (),
        whole.numbers[WORD * node.first_word :][: WORD * plan.word_count],
        whole.offsets[WORD * node.first_offset :][: WORD * len(plan.offset_views)],
        whole.lines[node.first_line :][: plan.checked],
    )


def _attempt(launcher: "Launcher", piece: Region, node: Node) -> Fault | None:
    for identity in piece.inputs:
        if identity not in launcher.buffers:
            return launcher.ledger.failed[identity]
    try:
        launcher.run(piece)
    except CompileError as error:
        return Fault.of(error)
    except (DeviceError, MemoryError) as error:
        fault = Fault.of(error)
        return Fault(fault.error, f"{node.plan.name} at {node.plan.line} failed. {fault.message}")
    launcher.ledger.settle()
    return None


def run_op_by_op(launcher: "Launcher", region: Region, recipe: Recipe) -> None:
    """Nothing is donated, and the results are stored last, so this too may be interrupted."""
    failed = launcher.ledger.failed
    launcher.ledger.settle()
    nodes, live = recipe.program.nodes, set(recipe.graph.live)
    ids = {FIRST_INPUT - index: identity for index, identity in enumerate(region.inputs)}
    last_reader = {operand: node for node in nodes for operand in node.operands}
    made: list[int] = []
    try:
        for node in nodes:
            piece = _region_of(node, region, ids, next(launcher.ids))
            results = range(piece.first, piece.first + len(node.values))
            ids.update(zip(node.values, results, strict=True))
            made += results
            if (fault := _attempt(launcher, piece, node)) is not None:
                failed.update(dict.fromkeys(results, fault))
            done = [
                each
                for each in node.operands
                if each >= 0 and each not in live and last_reader[each] is node
            ]
            launcher.release(ids[each] for each in done)
        for identity, value in enumerate(recipe.graph.live, region.first):
            if ids[value] in launcher.buffers:
                launcher.buffers[identity] = launcher.buffers[ids[value]]
            if ids[value] in launcher.padded:
                launcher.padded[identity] = launcher.padded[ids[value]]
            if ids[value] in failed:
                failed[identity] = failed[ids[value]]
    finally:
        launcher.release(made)
    launcher.release((*region.dropped, *region.consumed))
