"""Runs an op that has no lowering on the CPU, counted and warned of once."""

import warnings
from collections import defaultdict
from typing import Any

import torch

from deferfuse.counters import counters
from deferfuse.errors import FallbackWarning, user_line
from deferfuse.graph.arrays import dense_order, extent
from deferfuse.record import host_memory
from deferfuse.record.inference import Geometry
from deferfuse.record.operators import Operator, Values, map_tensors, tensors_in
from deferfuse.record.signature import storage_id

_warned: set[str] = set()


def count(operator: Operator, reason: str) -> None:
    name = operator.op._schema.name
    counters.fallbacks[name] += 1
    if name not in _warned:
        _warned.add(name)
        message = f"{name} at {user_line()} ran on the CPU, which ends the region and copies its tensors: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)


def forget_warnings() -> None:
    """Warn again of each op that falls back."""
    _warned.clear()


def _mirror(tensors: list[torch.Tensor], unread: set[int]) -> dict[int, torch.Tensor]:
    """CPU copies, by id, that share memory and have strides as the originals do."""
    from deferfuse.record import transfers

    groups = defaultdict(list)
    for tensor in tensors:
        groups[storage_id(tensor)].append(tensor)
    mirrors = {}
    for group in groups.values():
        spans = [
            (
                int(each.storage_offset()) * each.itemsize,
                extent(each.shape, each.stride()) * each.itemsize,
            )
            for each in group
        ]
        start = min(first for first, _ in spans) // 16 * 16
        copy = torch.zeros(
            max(first + length for first, length in spans) - start, dtype=torch.uint8, device="cpu"
        )
        if any(id(each) not in unread for each in group):
            data = (
                transfers.fetch(group[0], "fallback")
                .reshape(-1)
                .view("uint8")[start:][: copy.numel()]
            )
            host_memory.array_at(copy, copy.data_ptr(), host_memory.type_for(copy, copy.numel()))[
                : data.size
            ] = data
        for each in group:
            mirrors[id(each)] = host_memory.view_like(
                copy.untyped_storage(), each, int(each.storage_offset()) - start // each.itemsize
            )
    return mirrors


def _cpu_generator(generator: torch.Generator) -> torch.Generator:
    """A CPU generator for one draw of a `tpu` generator."""
    offset = generator.get_offset()
    generator.set_offset(offset + 1)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)) % 2**63)


def run(operator: Operator, values: Values, reason: str) -> Any:
    """Run a call on `tpu` tensors."""
    from deferfuse.record import storages, transfers

    if operator.op.is_view:
        raise NotImplementedError(
            f"{operator.op} returns a view, and is not supported on the tpu device."
        )
    outs = {id(each) for index in operator.outs for each in tensors_in(values[index])}
    inputs = {
        id(each)
        for index, value in enumerate(values)
        if index not in operator.outs
        for each in tensors_in(value)
    }
    mirrors = _mirror(
        [each for each in tensors_in(values) if each.device == transfers.DEVICE], outs - inputs
    )
    on_cpu = operator.replaced(
        map_tensors(lambda each: mirrors.get(id(each), each), values), device=torch.device("cpu")
    )
    with torch.random.fork_rng(devices=[], enabled=operator.random, device_type="cpu"):
        if operator.random:
            generator = _cpu_generator(
                operator.named(values).get("generator") or transfers.shim.default_generator()
            )
            torch.default_generator.set_state(generator.get_state())
            on_cpu = operator.replaced(on_cpu, generator=generator)
        results = operator.as_list(operator.call(on_cpu))

    def send(result: torch.Tensor) -> torch.Tensor:
        geometry = Geometry.of(result)
        if dense_order(geometry.shape, geometry.strides) is None:
            return result.to(transfers.DEVICE)
        target = torch.empty_strided(
            geometry.shape, geometry.strides, dtype=geometry.dtype, device=transfers.DEVICE
        )
        transfers.upload(target, result)
        return target

    pairs = zip(operator.returned, results, strict=True)
    sent = [
        map_tensors(send, result) if argument is None else values[argument]
        for argument, result in pairs
    ]
    for tensor in tensors_in([values[index] for index in operator.mutated(values)]):
        if (mirror := mirrors.get(id(tensor))) is not None:
            if mirror.shape != tensor.shape:
                storages.resize_strided(tensor, mirror.shape, mirror.stride())
            transfers.upload(tensor, mirror)
    count(operator, reason)
    return operator.from_list(sent)
