"""Runs an op that has no plan on the CPU, with copies of its tensors."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from deferfuse.backends.pjrt import buffers
from deferfuse.compat.torch_internals import storage_id
from deferfuse.errors import KERNEL_ADVICE, user_line
from deferfuse.frontends.device import transfers
from deferfuse.frontends.device.tape import DEVICE
from deferfuse.graph.arrays import ArrayType, dense_order
from deferfuse.graph.cuts import Reason
from deferfuse.ops.dtypes import BYTE, FROM_TORCH
from deferfuse.record import fallbacks, host_memory, native
from deferfuse.record.operators import Operator, Values, map_tensors, tensors_in
from deferfuse.record.planning.trials import Geometry, aligned_span, same_random_state

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)


def _mirror(operator: Operator, values: Values) -> dict[int, torch.Tensor]:
    """CPU copies of the call's tensors, by id, that share memory and have strides as they do."""

    inputs = [value for index, value in enumerate(values) if index not in operator.outs]
    read = {storage_id(each) for each in tensors_in(inputs) if each.device == DEVICE}
    groups = defaultdict(list)
    for tensor in tensors_in(values):
        if tensor.device == DEVICE:
            groups[storage_id(tensor)].append(tensor)
    mirrors = {}
    for storage, group in groups.items():
        start, end = aligned_span(group)
        copy = torch.zeros(end - start, dtype=torch.uint8, device="cpu")
        if storage in read:
            data = transfers.fetch(group[0], Reason.FALLBACK).reshape(-1).view(BYTE)[start:end]
            buffers.array_at(copy, copy.data_ptr(), ArrayType(data.shape, BYTE))[...] = data
        for each in group:
            offset = int(each.storage_offset()) - start // each.itemsize
            mirrors[id(each)] = host_memory.view_like(copy.untyped_storage(), each, offset)
    return mirrors


def _call(operator: Operator, values: Values) -> list[Any]:
    """A random op takes one draw of the device's generator, and none of the CPU's."""

    with same_random_state() if operator.random else contextlib.nullcontext():
        if operator.random:
            generator = operator.named(values).get("generator")
            generator = generator or native.shim.default_generator()
            offset = generator.get_offset()
            generator.set_offset(offset + 1)
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
            values = operator.replaced(values, generator=None)
        values = operator.replaced(values, device=torch.device("cpu"))
        try:
            return operator.as_list(operator.call(values))
        except NotImplementedError as error:
            if "Could not run" not in str(error):
                raise
    raise NotImplementedError(
        f"{operator.op} at {user_line()} has no kernel for these tensors on the tpu device, and "
        f"PyTorch has none to fall back to. It may be written for CUDA alone. {KERNEL_ADVICE}."
    )


def _send(result: torch.Tensor) -> torch.Tensor:
    if result.layout in _SPARSE_LAYOUTS:
        return result.to(DEVICE)
    geometry = Geometry.of(result)
    if dense_order(geometry.shape, geometry.strides) is None:
        return result.to(DEVICE)
    layout = geometry.shape, geometry.strides
    target = torch.empty_strided(*layout, dtype=geometry.dtype, device=DEVICE)
    transfers.upload(target, result)
    return target


def _stored_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which the device can copy whatever they stand for."""
    bits = torch.empty(0, dtype=_INTEGER_OF_SIZE[tensor.itemsize], device=tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return bits.set_(tensor.untyped_storage(), *layout)


def _write_back(tensor: torch.Tensor, mirror: torch.Tensor) -> None:
    from deferfuse.frontends.device import storages, transfers

    if mirror.shape != tensor.shape:
        storages.resize_strided(tensor, mirror.shape, mirror.stride())
    if tensor.dtype not in FROM_TORCH:
        tensor, mirror = _stored_bits(tensor), _stored_bits(mirror)
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.numel():
            tensor, mirror = tensor.narrow(axis, 0, 1), mirror.narrow(axis, 0, 1)
    transfers.upload(tensor, mirror)


def run(operator: Operator, values: Values, reason: str) -> Any:
    """Run a call on `tpu` tensors."""
    if operator.op.is_view:
        raise NotImplementedError(
            f"{operator.op} returns a view, and is not supported on the tpu device."
        )
    return _run(operator, values, reason, _mirror(operator, values), _write_back)


def _replace_contents(tensor: torch.Tensor, mirror: torch.Tensor) -> None:
    if tensor.layout == torch.strided:
        _write_back(tensor, mirror)
    elif tensor.is_sparse:
        tensor.copy_(mirror.to(DEVICE))
    else:
        tensor.resize_as_sparse_(sent := mirror.to(DEVICE)).copy_(sent)


def run_on_copies(operator: Operator, values: Values) -> Any:
    """Run a call that has a sparse tensor, whose parts no other argument shares."""
    tensors = list(tensors_in(values))
    if stranger := next(
        (each.device for each in tensors if each.dim() and each.device != DEVICE), None
    ):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{DEVICE} and {stranger}!"
        )
    # A kernel may make what its backward pass reads only if a tensor requires gradients.
    own = (each for each in tensors if each.device == DEVICE)
    mirrors = {id(each): each.cpu().requires_grad_(each.requires_grad) for each in own}
    return _run(
        operator, values, "it has no kernel for this sparse tensor", mirrors, _replace_contents
    )


def _run(
    operator: Operator,
    values: Values,
    reason: str,
    mirrors: dict[int, torch.Tensor],
    write_back: Callable[[torch.Tensor, torch.Tensor], None],
) -> Any:
    results = _call(operator, map_tensors(lambda each: mirrors.get(id(each), each), values))
    sent = [
        map_tensors(_send, result) if argument is None else values[argument]
        for argument, result in zip(operator.returned, results, strict=True)
    ]
    for tensor in tensors_in([values[index] for index in operator.mutated(values)]):
        if id(tensor) in mirrors:
            write_back(tensor, mirrors[id(tensor)])
    fallbacks.count(operator, reason)
    return operator.from_list(sent)
