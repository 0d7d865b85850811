"""Rewrites a region so that what repeats lies together: an optimizer's ops, by parameter."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count, groupby

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.region import UNINITIALIZED
from deferfuse.liveness.analysis import needed_nodes
from deferfuse.runtime.floor.items import Item, items_of
from deferfuse.runtime.pieces import Op

_items: RecentlyUsed[int, list[Item]] = RecentlyUsed(2**15)


def _apart(whole: Op, unused: Iterator[int]) -> list[Op]:
    """`unused` numbers the values that a later item overwrites."""
    plan = whole.plan
    if (items := _items.get(plan.id)) is None:
        _items.put(plan.id, items := items_of(plan), len(items) + 1)
    writers = {storage: at for at, item in enumerate(items) for storage in item.results}
    if not writers.keys() >= set(plan.results):
        return [whole]  # no step makes an empty result
    current = dict(zip(plan.reads, whole.operands, strict=True))
    final, ops = dict(zip(plan.results, whole.values, strict=True)), []
    for at, item in enumerate(items):
        operands = [current.get(storage, UNINITIALIZED) for storage in item.reads]
        values = [final[each] if writers[each] == at else next(unused) for each in item.results]
        current.update(zip(item.results, values, strict=True))
        words = [whole.words[slot] for slot in item.slots]
        offsets = [whole.offsets[slot] for slot in item.offsets]
        ops.append(Op(item.plan, operands, values, words, offsets, whole.line))
    return ops


def _by_item(ops: Sequence[Op]) -> list[Op]:
    """Ops that pass values to each other become neighbours, and keep their order."""
    from networkx.utils import UnionFind  # which is slow to import

    groups = UnionFind(range(len(ops)))
    makers = {value: index for index, op in enumerate(ops) for value in op.values}
    for index, op in enumerate(ops):
        groups.union(index, *(makers[operand] for operand in op.operands if operand in makers))
    return [ops[index] for group in sorted(map(sorted, groups.to_sets())) for index in group]


def arrange(recorded: Sequence[Op], kept: Collection[int], first_unused: int) -> list[Op]:
    """Dead ops are left out. `first_unused` is the count of the region's values."""
    unused, ops = count(first_unused), []
    for are_lists, run in groupby(needed_nodes(recorded, kept), lambda op: op.plan.has_items):
        whole = list(run)
        ops += (
            _by_item([item for op in whole for item in _apart(op, unused)]) if are_lists else whole
        )
    return needed_nodes(ops, kept)
