"""Takes the plan of an op over lists, such as an optimizer's, apart into a plan for each item."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.plan import Number, Plan, Step

_plans: RecentlyUsed[Hashable, Plan] = RecentlyUsed(4096)


class Item(NamedTuple):
    """A plan, and where the whole plan has its storages, slots and offsets."""

    plan: Plan
    reads: list[int]
    results: list[int]
    slots: list[int]
    offsets: list[int]


def _item_steps(step: Step) -> Iterator[Step]:
    """A step over lists writes some of them whole, and then any tensors that its items share."""
    count = len(step.arguments[0]) if step.rule.per_item else 1
    if count < 2:
        yield step
        return
    listed = len(step.destinations) // count * count
    for index in range(count):
        arguments = (
            each[index : index + 1] if isinstance(each, list) else each for each in step.arguments
        )
        destinations = step.destinations[index:listed:count] + step.destinations[listed:]
        yield replace(step, arguments=tuple(arguments), destinations=destinations)


def _groups(steps: Sequence[Step], lasting: set[int]) -> Iterator[Sequence[Step]]:
    """Steps that share a temporary storage stay together."""
    used = [{view.storage for view in step.views()} - lasting for step in steps]
    last_use = {storage: index for index, storages in enumerate(used) for storage in storages}
    start = end = 0
    for index, storages in enumerate(used):
        end = max(end, index, *map(last_use.__getitem__, storages))
        if end == index:
            yield steps[start : index + 1]
            start = index + 1


def _hashable(part: Any) -> Hashable:
    if isinstance(part, list | tuple):
        return tuple(map(_hashable, part))
    # 1, 1.0 and True are equal, and are other programs.
    return part if isinstance(part, View | Number | ArrayType) else repr(part)


def _plan(whole: Plan, steps: tuple[Step, ...], **fields: Any) -> Plan:
    """Hashing its arguments costs a tenth of making one."""
    calls = [(each.arguments, [*each.keywords.items()], each.destinations) for each in steps]
    rules = tuple((each.rule.name, each.promotion) for each in steps)
    slots = tuple((slot.kind, slot.dtype) for slot in fields["slots"])
    identity = whole.name, rules, _hashable(calls), *(fields | {"slots": slots}).values()
    if (plan := _plans.get(identity)) is None:
        plan = Plan(whole.name, steps=steps, fresh=(), line=whole.line, **fields)
        _plans.put(identity, plan)
    return plan


def _item(plan: Plan, steps: Sequence[Step], types: list[ArrayType], lasting: set[int]) -> Item:
    views = (view for step in steps for view in step.views())
    order = sorted(dict.fromkeys(view.storage for view in views), key=lambda at: at not in lasting)
    storages = {storage: index for index, storage in enumerate(order)}
    slots: dict[int, int] = {}
    offsets: dict[int, int] = {}

    def renumbered(part: Any) -> Any:
        match part:
            case View(offset_slot=slot):
                slot = None if slot is None else offsets.setdefault(slot, len(offsets))
                layout = part.dtype, part.shape, part.strides, part.offset
                return View(storages[part.storage], *layout, slot, part.conjugate, part.negative)
            case Number():
                own = (slots.setdefault(slot, len(slots)) for slot in part.slots)
                return Number(tuple(own), part.dtype)
        return part

    own = _plan(
        plan,
        tuple(step.mapped(renumbered) for step in steps),
        storages=tuple(types[storage] for storage in order),
        operand_count=len(lasting.intersection(order)),
        slots=tuple(plan.slots[slot] for slot in slots),
        offset_views=tuple(renumbered(plan.offset_views[slot]) for slot in list(offsets)),
    )
    reads, results = ([order[at] for at in each] for each in (own.reads, own.results))
    return Item(own, reads, results, list(slots), list(offsets))


def items_of(plan: Plan) -> list[Item]:
    """Plans that, run in order on the whole plan's storages, do what it does."""
    steps = [each for step in plan.steps for each in _item_steps(step)]
    types, lasting, items = list(plan.storages), {*plan.reads, *plan.results}, []
    for group in _groups(steps, lasting):
        items.append(item := _item(plan, group, types, lasting))
        for storage, kind in zip(item.results, item.plan.result_types, strict=True):
            types[storage] = kind
    return items
