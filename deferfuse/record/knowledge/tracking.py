"""Which calls the shim keeps a history of, so that the host can go over them later."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.plan import Plan, Step
from deferfuse.graph.region import UNINITIALIZED, Bundle, Node
from deferfuse.ops.dtypes import FLOAT32, FLOAT64
from deferfuse.ops.registry import OpSpec


class Traits(NamedTuple):
    runs_on_host: bool  # given its operands' elements
    has_range: bool  # it says something of its results even without those


_traits: RecentlyUsed[int, Traits] = RecentlyUsed(2**14)


def _is_host_dtype(dtype: np.dtype) -> bool:
    """Floats only serve to make integers, as when T5 takes a logarithm of its positions."""
    return dtype.kind in "biu" or dtype in (FLOAT32, FLOAT64)


def only_copies(step: Step) -> bool:
    spec = cast(OpSpec, step.rule)
    return spec.only_copies and spec.fuses


def runs_on_host(step: Step) -> bool:
    spec = cast(OpSpec, step.rule)
    is_elementwise = spec.fuses and step.op is not None and step.op.namespace == "aten"
    views = step.views()
    return (
        bool(spec.on_host or only_copies(step) or is_elementwise)
        and "seed" not in spec.needs
        and all(_is_host_dtype(view.dtype) and not view.negative for view in views)
    )


def _gives_range(step: Step) -> bool:
    spec = cast(OpSpec, step.rule)
    makes_integers = any(view.dtype.kind in "iu" for view in filter(None, step.destinations))
    if spec.range is None:
        return makes_integers and only_copies(step)
    # A histogram's counts are floats.
    return makes_integers or not (spec.fuses or spec.on_host)


def traits_of(plan: Plan) -> Traits:
    # By pattern, since a plan for a new size would have to make its steps for this.
    if (traits := _traits.get(plan.pattern)) is None:
        steps = () if plan.has_effect else plan.steps
        traits = Traits(
            bool(steps) and all(map(runs_on_host, steps)), any(map(_gives_range, steps))
        )
        _traits.put(plan.pattern, traits)
    return traits


def track_plan(native: Any, plan: Plan) -> None:
    """Tell the shim's form of a plan what it stands for, and its id once its checks have passed."""
    native.track(plan, plan.unchecked_id, plan.has_effect, *traits_of(plan))


class TrackedBundle(NamedTuple):
    bundle: Bundle
    # Those that the host goes over, each with whether its results are needed or only its check.
    nodes: list[tuple[Node, bool]]


def _may_be_known(nodes: Sequence[Node]) -> set[int]:
    """The values of a compiled graph that the host may know something of."""
    with_data, with_range = {UNINITIALIZED}, set[int]()
    for node in nodes:
        plan, traits = node.plan, traits_of(node.plan)
        for operand, storage in zip(node.operands, plan.reads, strict=True):
            if operand < 0 and plan.storages[storage].dtype.kind in "biu":
                with_data.add(operand)
        if traits.runs_on_host and with_data.issuperset(node.operands):
            with_data.update(node.values)
        elif traits.has_range:
            with_range.update(node.values)
    return with_data | with_range


def tracked_in(bundle: Bundle, integers: Iterable[int]) -> tuple[TrackedBundle, bool]:
    """For one that has these `integers` among its results. Also whether any of them is known."""
    known = _may_be_known(bundle.nodes)
    wanted = known.intersection(integers)
    has_range, nodes = bool(wanted), []
    for node in reversed(bundle.nodes):
        if (is_needed := not wanted.isdisjoint(node.values)) or node.plan.checked:
            nodes.append((node, is_needed))
            wanted |= known.intersection(node.operands)
    return TrackedBundle(bundle, nodes[::-1]), has_range


def track_bundle(native: Any, bundle: Bundle, integers: Iterable[int]) -> None:
    """`track_plan` for a compiled graph."""
    tracked, has_range = tracked_in(bundle, integers)
    native.track(tracked, bundle.checking(()).id, False, False, has_range)
