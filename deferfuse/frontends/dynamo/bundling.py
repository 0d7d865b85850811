"""Turns what was captured into a bundle, the shim's plan for it, and a way to make its outputs."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.compat.torch_internals import below_autograd_views, storage_id, with_signs_of
from deferfuse.frontends.dynamo import draws
from deferfuse.frontends.dynamo.capture import NO_TENSOR, Capture
from deferfuse.frontends.dynamo.nodes import is_on_device
from deferfuse.graph.arrays import ArrayType, dense_strides
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Bundle, Node
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.record import host_memory, native
from deferfuse.record.knowledge.tracking import track_bundle
from deferfuse.record.planning.planner import described
from deferfuse.record.planning.steps import Unplannable
from deferfuse.runtime.plans import known_plans

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class SavedDraw:
    """Stands for the generator's state after this many of the bundle's draws."""

    count: int


def _viewer(
    like: torch.Tensor, dtype: torch.dtype | None
) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """Makes a view laid out as `like` at an offset of a tensor, which may have a known `dtype`."""
    shape, strides = tuple(like.shape), like.stride()
    if like.dtype == dtype and not like.is_conj() and not like.is_neg():
        return lambda tensor, offset: tensor.as_strided(shape, strides, offset)
    model = with_signs_of(
        torch.empty_strided(shape, strides, dtype=like.dtype, device="meta"), like
    )
    return lambda tensor, offset: host_memory.view_like(tensor.untyped_storage(), model, offset)


class Outputs:
    """The shim makes one tensor for each new storage. Any other output is made here."""

    bundle: Bundle

    def __init__(self, capture: Capture, results: Sequence[Any]) -> None:
        self.storages: list[torch.Tensor] = []  # a tensor of each new one
        self.layouts: list[tuple[Sequence[int], Sequence[int]]] = []
        self._constants: list[Any] = [None] * len(results)
        # Each begins with the output's position.
        self._fresh: list[tuple[int, int]] = []
        self._views: list[tuple[int, int, Callable[..., torch.Tensor], int]] = []
        self._input_views: list[tuple[int, int, Callable[..., torch.Tensor], int, bool]] = []
        self._draws: list[tuple[int, int]] = []
        numbers: dict[int, int] = {}
        inputs = {storage_id(each): index for index, each in enumerate(capture.inputs)}
        for place, result in enumerate(results):
            if isinstance(result, SavedDraw):
                self._draws.append((place, result.count))
            elif not isinstance(result, torch.Tensor):
                self._constants[place] = result
            elif storage_id(result) in inputs:
                anchor, offset = capture.offset_of(result)
                index = inputs[storage_id(result)] if anchor == NO_TENSOR else anchor
                source = capture.inputs[index]
                is_plain = not source.is_conj() and not source.is_neg()
                view = _viewer(result, source.dtype if is_plain else None)
                self._input_views.append((place, index, view, offset, anchor != NO_TENSOR))
            else:
                number = numbers.setdefault(storage_id(result), len(numbers))
                self._add_fresh(place, result, capture.base_of(result), number)

    def _add_fresh(self, place: int, result: torch.Tensor, base: ArrayType, number: int) -> None:
        dtype, offset = TO_TORCH[base.dtype], int(result.storage_offset())
        if number == len(self.storages):
            self.storages.append(result)
            if result.dtype == dtype and not (offset or result.is_conj() or result.is_neg()):
                self.layouts.append((result.shape, result.stride()))
                self._fresh.append((place, number))
                return
            shape = base.shape
            self.layouts.append((shape, dense_strides(shape, range(len(shape)))))
        self._views.append((place, number, _viewer(result, dtype), offset))

    @staticmethod
    def check(result: Any) -> None:
        is_tensor = isinstance(result, torch.Tensor) and is_on_device(result)
        if not is_tensor and not isinstance(result, int | float | SavedDraw | None):
            raise Unplannable("its result is neither a tpu tensor nor a size")

    def assemble(self, inputs: Tensors, fresh: Tensors, position: tuple[int, int]) -> list[Any]:
        """`position` is the generator's before the call."""
        results = self._constants.copy()
        for place, number in self._fresh:
            results[place] = fresh[number]
        if self._views:
            # Autograd forbids writing to an output that it knows to be a view.
            with below_autograd_views():
                for place, number, view, offset in self._views:
                    results[place] = view(fresh[number], offset)
        for place, index, view, offset, is_relative in self._input_views:
            source = inputs[index]
            results[place] = view(source, offset + source.storage_offset() * is_relative)
        for place, count in self._draws:
            results[place] = draws.state_at(position[0], position[1] + count)
        return results


def _mark_updates(
    nodes: Sequence[Node], updates: Sequence[tuple[int, Any]], taken: set[Any]
) -> None:
    """For each input and its new value, mark the ops between as updating it in place.

    The way leads through no `taken` value, which is another storage's.

    Liveness then gives the new value that input's buffer. Any other would cost XLA a copy.
    """
    makers = {value: (node, at) for node in nodes for at, value in enumerate(node.values)}

    def type_of(value: int) -> ArrayType:
        node, at = makers[value]
        return node.plan.result_types[at]

    for old, new in updates:
        # For each value that the search has reached: the value made of it, and as which operand.
        uses: dict[int, tuple[int, int]] = {}
        queue = deque([new])
        while queue and old not in uses:
            node, at = makers[value := queue.popleft()]
            for read in node.plan.flows[at]:
                operand = node.operands[read]
                is_link = operand >= 0 and operand not in taken and type_of(operand) == type_of(new)
                if operand not in uses and (is_link or operand == old):
                    uses[operand] = value, read
                    queue += [operand] * is_link
        value = old
        while value in uses:
            value, read = uses[value]
            node, at = makers[value]
            node.plan.replaces = (*node.plan.replaces[:at], read, *node.plan.replaces[at + 1 :])
            taken.add(value)


def bundle_up(
    capture: Capture, results: Sequence[Any], number: int, source: int
) -> tuple[Any, Outputs]:
    """The shim's plan, whose calls will return `number`, and how to make outputs of its results."""
    if not capture.nodes:
        raise Unplannable("it only makes views")
    outputs, value_of = Outputs(capture, results), capture.value_of
    written = {at: each for at, each in enumerate(capture.operands) if value_of(each) >= 0}
    stored = [*written.values(), *outputs.storages]
    if capture.assertions and not stored:
        raise Unplannable("it has no result for its assertions to fail")
    taken = set()
    for tensor in stored:
        if capture.assertions or (value_of(tensor) != UNINITIALIZED and value_of(tensor) in taken):
            capture.duplicate(tensor)
        taken.add(value_of(tensor))
    nodes, reads = capture.nodes, capture.reads
    old = {operand: FIRST_INPUT - index for index, operand in enumerate(reads)}
    updates = [(old[at], value_of(each)) for at, each in written.items() if at in old]
    _mark_updates(nodes, updates, taken)
    wiring = [(node.plan.id, node.operands, node.plan.replaces, node.plan.line) for node in nodes]
    declared = [(each.lengths[0], each.bound) for each in nodes[0].declared]
    outputs.bundle = bundle = Bundle(fingerprint((wiring, declared)), nodes, len(reads))
    known_plans.update((each.id, each) for each in (bundle, bundle.checking(())))
    fresh = [
        (described(base), *layout, base.nbytes)
        for base, layout in zip(
            map(capture.base_of, outputs.storages), outputs.layouts, strict=True
        )
    ]
    plan = native.shim.Plan(
        bundle.id,
        reads,
        [tensor for tensor, _ in capture.offsets],
        [(at, described(capture.base_of(each))) for at, each in written.items()],
        fresh,
        capture.slots,
        [(-1, True, range(len(fresh)))],
        False,  # its draws are among its slots
        config.fast_path(),
    )
    plan.bundle(
        *(number, nodes[-1].values.stop),
        *(source, len(nodes), bundle.weight),
        [*map(value_of, stored)],
        [shift for _, shift in capture.offsets],
    )
    plan.seconds = client.planning_backend().seconds_for([node.plan for node in nodes])
    integers = (each for each in stored if capture.base_of(each).dtype.kind in "biu")
    track_bundle(plan, bundle, map(value_of, integers))
    return plan, outputs
