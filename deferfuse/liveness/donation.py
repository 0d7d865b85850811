"""Keeps the work that needs memory apart from the launches that hold the program's state.

A launch that fails has already taken its donated inputs. So inputs are donated only by a launch
that needs so little memory that it can be sure of it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, dropwhile

from deferfuse.graph.plan import LIGHT
from deferfuse.graph.region import Graph, Node
from deferfuse.liveness.analysis import ancestors_in, needed_nodes

# Writing this much anew costs less than one more launch would.
SMALL_BYTES = 2**20
# A launch that needs no more can be made sure of its memory beforehand.
_LIGHT_BYTES = 2**23
# Beside the weights that a launch reads, state that is this many times smaller is cheap to copy.
_LITTLE_STATE = 32
# A region that goes back and forth more often, as over a decoder's cache, runs whole.
_MOST_STAGES = 6


def _new_bytes(node: Node, updates: Collection[int]) -> dict[int, int]:
    """The size of each result that takes the place of no other value."""
    results = list(zip(node.values, node.plan.result_types, strict=True))[len(node.plan.writes) :]
    return {value: kind.nbytes for value, kind in results if value not in updates}


def _needed_bytes(node: Node, live: Collection[int], updates: Collection[int]) -> float:
    """The most memory that it takes, beyond that of the values that it replaces."""
    if node.plan.workspace:
        return math.inf
    sizes, steps = _new_bytes(node, updates), node.plan.steps
    # Such an op is fused into its readers, and so only what is kept takes memory.
    is_fused = all(step.rule.weight == LIGHT or step.rule.per_item for step in steps)
    return sum(size for value, size in sizes.items() if value in live or not is_fused)


def is_light(nodes: Sequence[Node], live: Collection[int]) -> bool:
    kept, updates = set(live), ancestors_in(nodes)
    return sum(_needed_bytes(node, kept, updates) for node in nodes) <= _LIGHT_BYTES


def _state_of(nodes: Sequence[Node], graph: Graph, ancestors: dict[int, int]) -> dict[int, int]:
    """The size of each input that a live value takes the place of."""
    live, state = set(graph.live), {}
    for node in nodes:
        for value, kind in zip(node.values, node.plan.result_types, strict=True):
            if value in live and ancestors.get(value) in graph.consumed:
                state[ancestors[value]] = kind.nbytes
    return state


def _read_bytes(nodes: Sequence[Node]) -> int:
    reads = (
        (operand, node.plan.storages[storage])
        for node in nodes
        for operand, storage in zip(node.operands, node.plan.reads, strict=True)
    )
    return sum({operand: kind.nbytes for operand, kind in reads if operand < 0}.values())


def safe_donors(graph: Graph, is_worth_overlap: bool = False) -> set[int]:
    """The inputs that a launch of the whole graph may overwrite.

    Only a launch that overwrites none can start ahead, which is worth a copy of a little state.
    """
    if not graph.consumed:
        return set()
    nodes = needed_nodes(graph.nodes, graph.live)
    ancestors = ancestors_in(nodes)
    state = _state_of(nodes, graph, ancestors)
    is_light_work = is_light(nodes, graph.live)
    if is_light_work and not (
        is_worth_overlap
        and any(node.plan.multiplies for node in nodes)
        and sum(state.values()) <= max(SMALL_BYTES, _read_bytes(nodes) // _LITTLE_STATE)
    ):
        donors = set(graph.consumed)
    else:
        made = sum(size for node in nodes for size in _new_bytes(node, ancestors).values())
        # Only state that dwarfs the work, such as a decoder's cache, is too costly to copy.
        is_costly = not is_light_work and sum(state.values()) > max(SMALL_BYTES, made)
        donors = set(state) if is_costly else set()
        given_up = (node.operands for node in nodes if node.plan.reuses_operands)
        donors.update(graph.consumed.intersection(chain.from_iterable(given_up)))
    # If a check of the device's fails, each update from there on leaves the old value in place.
    unverified = dropwhile(lambda node: not node.plan.checked, nodes)
    return donors - {ancestors.get(value) for node in unverified for value in node.values}


def stages_of(graph: Graph) -> list[list[Node]] | None:
    """The graph as stages that either compute or update, if it does both and can be divided so."""
    nodes = needed_nodes(graph.nodes, graph.live)
    if is_light(nodes, graph.live):
        return None
    ancestors, live = ancestors_in(nodes), set(graph.live)
    state = _state_of(nodes, graph, ancestors)
    stages: dict[int, list[Node]] = defaultdict(list)
    stage_of: dict[int, int] = {}
    computes = False
    for node in nodes:
        stage = max((stage_of[each] for each in node.operands if each >= 0), default=0)
        updated = sum(state.get(ancestors.get(value, 0), 0) for value in node.values)
        needs_memory = node.plan.multiplies or _needed_bytes(node, live, ancestors) > SMALL_BYTES
        # Even stages compute, and odd ones update. Batch norm does both, to little state.
        if updated > SMALL_BYTES and needs_memory:
            return None  # as attention over a cache, which no division can make safer
        if updated and not needs_memory:
            stage += stage % 2 == 0
        elif needs_memory:
            stage, computes = stage + stage % 2, True
        stages[stage].append(node)
        stage_of.update(dict.fromkeys(node.values, stage))
    if not computes or not 1 < len(stages) <= _MOST_STAGES:
        return None
    return [stages[stage] for stage in sorted(stages)]
