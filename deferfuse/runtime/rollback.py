"""Undoes the writes of a block's region that depend on a bad op.

On the CPU the program would have stopped at that op. So a storage whose value failed gets the one
that it had just before, which is computed again: a block's inputs are never donated.
"""

from deferfuse.graph.region import (
    FIRST_INPUT,
    UNINITIALIZED,
    WORD,
    Region,
    program_length,
    unpack,
)
from deferfuse.runtime.pending_errors import Fault
from deferfuse.runtime.queue import LAUNCH_ERRORS, LaunchQueue
from deferfuse.runtime.values import ValueTable


def roll_back(region: Region, queue: LaunchQueue, values: ValueTable) -> Fault | None:
    """Return the first fault, if any. A value stays failed if the region has none for its place."""
    failed = values.errors.failed
    if not failed:
        return None
    graph, replaced = queue.recipes.find(region).graph, unpack(region.replaced)
    earlier: dict[int, int] = {}  # for the id of each failed value, the operand to take its place
    for identity, operand in enumerate(graph.live, region.first):
        if identity in failed:
            while operand >= failed[identity].first_value:
                operand = replaced[operand]
            earlier[identity] = operand
    first = min(map(failed.__getitem__, earlier), key=lambda each: each.first_value, default=None)
    ids = {FIRST_INPUT - index: identity for index, identity in enumerate(region.inputs)}
    wanted = sorted(operand for operand in earlier.values() if operand >= 0)
    if wanted:
        start, live = program_length(graph.nodes), bytearray(len(replaced))
        for value in wanted:
            live[value] = True
        donated = bytes(len(region.inputs))
        fingerprint = region.fingerprint[:start] + live + donated + region.fingerprint[-WORD:]
        replay = region._replace(fingerprint=fingerprint, first=next(values.ids), dropped=())
        ids.update((value, identity) for identity, value in enumerate(wanted, replay.first))
        try:
            queue.run(replay._replace(loans=()))
        except LAUNCH_ERRORS:
            queue.run_op_by_op(replay)
        queue.wait_for_device()
    for identity, operand in earlier.items():
        if operand != UNINITIALIZED and values.is_intact(ids[operand]):
            values.rename(ids[operand], identity)
    return first
