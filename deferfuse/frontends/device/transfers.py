"""Copies between CPU tensors and `tpu` tensors."""

from typing import Any

import numpy as np
import torch

from deferfuse.backends import hollow
from deferfuse.backends.pjrt import buffers, client
from deferfuse.compat.torch_internals import is_all_zeros, viewed_by
from deferfuse.frontends.device.downloads import Downloading, downloads
from deferfuse.frontends.device.tape import (
    DEVICE,
    assign,
    base_of,
    check_bounds,
    collect,
    tape,
    value_of,
)
from deferfuse.frontends.device.threads import cut_writer_of, own_cuts
from deferfuse.graph.arrays import ArrayType, dense_order
from deferfuse.graph.cuts import Reason
from deferfuse.ops.dtypes import BYTE, FROM_TORCH, TO_TORCH
from deferfuse.record import host_memory, native
from deferfuse.record.knowledge import origins
from deferfuse.record.knowledge.facts import Facts
from deferfuse.runtime.faults import Fault
from deferfuse.runtime.runtime import runtime

_MOST_NUMPY_AXES = 64
# Sending this little to the host takes no longer than setting up a copy that does not block.
_SMALL_BYTES = 2**16


def store(tensor: torch.Tensor, array: np.ndarray, blocks: bool = True) -> None:
    """Make a copy of `array` the value of the tensor's whole storage."""
    own = own_cuts()
    if value_of(tensor) != 0:
        own.wait_for_checks()
    own.before_upload(array.nbytes)
    collect()
    kind = ArrayType(array.shape, array.dtype)
    facts = None if hollow.is_on() and not hollow.keeps(kind) else Facts.of_upload(array)
    assign(tensor, kind, identity := runtime.upload(array, blocks), facts)
    own.after_upload(identity, kind.shape)


def _may_be_known(tensor: torch.Tensor) -> bool:
    origin = None if tensor.is_floating_point() else tape.source_of(tensor)[0]
    return origin is not None and bool(origin.has_data)


def _known_on_host(tensor: torch.Tensor) -> np.ndarray | None:
    """A value that the device has ready is read from there, so that the host computes nothing."""
    if not _may_be_known(tensor) or runtime.is_ready(value_of(tensor) or 0):
        return None
    array = origins.known_elements(tape.source_of(tensor))
    return None if array is None else array.reshape(base_of(tensor).shape)


def _from_device(tensor: torch.Tensor, reason: Reason) -> np.ndarray:
    own, found = own_cuts(), None
    if not _may_be_known(tensor) and value_of(tensor) is not None:
        own.cut_if_due()
    while found is None:
        if (value := value_of(tensor)) is None:
            cut_writer_of(tensor, reason)
        elif value:
            found = runtime.read(value, own.inbox)
            assert found is not None or value_of(tensor) != value
        else:
            found = np.zeros((base := base_of(tensor)).shape, base.dtype)
    if isinstance(found, Fault):
        own.raise_fault(found)
    return found


def fetch(tensor: torch.Tensor, reason: Reason = Reason.READ) -> np.ndarray:
    """The value of the tensor's whole storage. It may be a view of the device's memory."""
    downloads.finish()
    own = own_cuts()
    if (array := _known_on_host(tensor)) is None:
        array = _from_device(tensor, reason)
    own.take_orphaned_faults()
    if own.inbox.is_urgent:
        own.raise_fault()
    return array


def _is_laid_out_like(source: torch.Tensor, target: torch.Tensor) -> bool:
    same_kind = source.dtype == target.dtype and not source.is_conj() and not source.is_neg()
    same_order = source.stride() == target.stride() or (
        source.is_contiguous() and target.is_contiguous()
    )
    return same_kind and source.shape == target.shape and same_order and not is_all_zeros(source)


def _converted(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu")
    if hollow.is_on() and not _may_be_kept(target):
        source.expand(target.shape)  # which checks the shapes, and reads nothing
        return copy
    return copy.copy_(source)


def _may_be_kept(tensor: torch.Tensor) -> bool:
    return hollow.keeps(ArrayType(tuple(tensor.shape), FROM_TORCH.get(tensor.dtype, BYTE)))


def is_known_without_computing(tensor: torch.Tensor) -> bool:
    """With shapes alone: whether it holds a few integers that were uploaded, or nothing yet."""
    if not hollow.is_on() or not _may_be_kept(tensor) or (value := value_of(tensor)) is None:
        return False
    return value == 0 or runtime.was_kept(value)


def upload(target: torch.Tensor, source: torch.Tensor, blocks: bool = True) -> None:
    """`target.copy_(source)` for a CPU source. Host data is copied before this returns."""
    downloads.finish_if_writing(source)
    base = base_of(target)
    dense = target.is_contiguous() or dense_order(target.shape, target.stride()) is not None
    if not dense or target.nbytes != base.nbytes or target.is_conj() or target.is_neg():
        # A source that broadcasts is sent as it is. The device's copy checks the shapes.
        staged = torch.empty(source.shape, dtype=target.dtype, device=DEVICE)
        upload(staged, source, blocks)
        target.copy_(staged)
        return
    if not _is_laid_out_like(source, target):
        source = _converted(source, target)
    if target.numel():
        kind = (
            base
            if FROM_TORCH.get(target.dtype, BYTE) == base.dtype
            else host_memory.type_for(target, base.nbytes)
        )
        if kind.ndim > _MOST_NUMPY_AXES:
            kind = ArrayType((kind.size,), kind.dtype)
        store(target, buffers.array_at(source, source.data_ptr(), kind), blocks)


def _worth_sending(tensor: torch.Tensor) -> torch.Tensor:
    """Cut a small view out on the device, rather than send its whole storage to the host."""
    size = 0 if client.planning_backend().is_host else base_of(tensor).nbytes
    small = size > 2**20 and size > 4 * tensor.nbytes and tensor.dtype in FROM_TORCH
    return tensor.clone() if small else tensor


def download(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)` for a CPU target."""
    check_bounds(source)
    source = _worth_sending(source)
    array = fetch(source)
    target.copy_(host_memory.borrow(array, source))


def _may_arrive_later(target: torch.Tensor, source: torch.Tensor) -> bool:
    kinds = {type(each) for each in (target, viewed_by(target)) if each is not None}
    return (
        # As on CUDA, a copy to ordinary memory blocks, and programs rely on that.
        target.is_cpu
        and target.is_pinned()
        # Nothing would tell of a read through NumPy, or through an address.
        and not native.shim.is_shared(target)
        and kinds <= {torch.Tensor, Downloading}
        and native.shim.open_tape() is None
        # A call that may be an error must raise now.
        and target.shape == source.shape
        and 0 not in (*target.shape, *target.stride())
        and source.dtype in FROM_TORCH
    )


def _is_at_hand(tensor: torch.Tensor) -> bool:
    is_near = client.backend().is_host or base_of(tensor).nbytes <= _SMALL_BYTES
    is_ready = runtime.is_ready(value_of(tensor) or 0)
    return (is_near and is_ready) or _known_on_host(tensor) is not None


def start_download(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source, non_blocking=True)` for a CPU target."""
    if not _may_arrive_later(target, source):
        return download(target, source)
    with downloads.lock:
        downloads.finish_ready()
        if not downloads.unfinished and _is_at_hand(source):
            return download(target, source)
        snapshot = source.clone()  # so that the source is free to be overwritten or donated
        own_cuts().cut(Reason.READ, wait=False)
        runtime.prefetch(value := value_of(snapshot) or 0)
        downloads.expect(target, value, lambda: download(target, snapshot))
    return None


def item(tensor: torch.Tensor) -> Any:
    check_bounds(tensor)
    if tensor.numel() == 0:
        raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
    tensor = _worth_sending(tensor)
    array = fetch(tensor)
    if TO_TORCH[array.dtype] == tensor.dtype and not tensor.is_conj() and not tensor.is_neg():
        return array.item(int(tensor.storage_offset()))
    return torch.ops.aten._local_scalar_dense(host_memory.borrow(array, tensor))
