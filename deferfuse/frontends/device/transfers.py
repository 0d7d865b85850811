"""Copies between CPU tensors and `tpu` tensors."""

import math
from typing import Any

import numpy as np
import torch

from deferfuse.backends.pjrt import client
from deferfuse.frontends.device.downloads import Arriving, arrivals
from deferfuse.graph.arrays import ArrayType, dense_order, extent
from deferfuse.ops.dtypes import BYTE, FROM_TORCH, TO_TORCH
from deferfuse.record import device, host_memory, startup
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.progress import is_ready
from deferfuse.runtime.uploads import Uploader

shim = device.require_shim()
DEVICE = torch.device(device.NAME, 0)

_MOST_NUMPY_AXES = 64
# Sending this little to the host takes no longer than setting up a copy that does not block.
_SMALL_BYTES = 2**16
_uploader = Uploader(shim)


def base_of(tensor: torch.Tensor) -> ArrayType:
    shape, dtype, _, _ = shim.inspect(tensor)
    if dtype in FROM_TORCH:
        return ArrayType(tuple(shape), FROM_TORCH[dtype])
    return ArrayType((math.prod(shape) * dtype.itemsize,), BYTE)


def check_bounds(tensor: torch.Tensor) -> None:
    needed = (tensor.storage_offset() + extent(tensor.shape, tensor.stride())) * tensor.itemsize
    # A Python object for the storage would keep autograd from adding into it, on this call alone.
    if tensor.numel() and needed > (size := base_of(tensor).nbytes):
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} needs {needed} bytes, "
            f"but its storage has {size}."
        )


def store(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Make a copy of `array` the value of the tensor's whole storage."""
    shim.assign(tensor, (array.shape, TO_TORCH[array.dtype]), _uploader.upload(array))


def fetch(tensor: torch.Tensor, reason: str) -> np.ndarray:
    """The value of the tensor's whole storage. It may be a view of the device's memory."""
    arrivals.finish()
    with launcher.lock:
        _, _, value, pending = shim.inspect(tensor)
        while pending:
            launcher.materialize(shim, reason)
            _, _, value, pending = shim.inspect(tensor)
        if value:
            return launcher.read(value)
    base = base_of(tensor)
    return np.zeros(base.shape, base.dtype)


def _is_laid_out_like(source: torch.Tensor, target: torch.Tensor) -> bool:
    same_kind = source.dtype == target.dtype and not source.is_conj() and not source.is_neg()
    same_order = source.stride() == target.stride() or (
        source.is_contiguous() and target.is_contiguous()
    )
    return same_kind and source.shape == target.shape and same_order and not source._is_zerotensor()


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)` for a CPU source. Host data is copied before this returns."""
    arrivals.finish_if_writing(source)
    base = base_of(target)
    dense = dense_order(target.shape, target.stride()) is not None
    if not dense or target.nbytes != base.nbytes or target.is_conj() or target.is_neg():
        # A source that broadcasts is sent as it is. The device's copy checks the shapes.
        staged = torch.empty(source.shape, dtype=target.dtype, device=DEVICE)
        upload(staged, source)
        target.copy_(staged)
        return
    if not _is_laid_out_like(source, target):
        source = torch.empty_strided(
            target.shape, target.stride(), dtype=target.dtype, device="cpu"
        ).copy_(source)
    if target.numel():
        kind = (
            base
            if FROM_TORCH.get(target.dtype, BYTE) == base.dtype
            else host_memory.type_for(target, base.nbytes)
        )
        if kind.ndim > _MOST_NUMPY_AXES:
            kind = ArrayType((kind.size,), kind.dtype)
        store(target, host_memory.array_at(source, source.data_ptr(), kind))


def _worth_sending(tensor: torch.Tensor) -> torch.Tensor:
    """Cut a small view out on the device, rather than send its whole storage to the host."""
    size = base_of(tensor).nbytes
    small = size > 2**20 and size > 4 * tensor.nbytes and tensor.dtype in FROM_TORCH
    return tensor.clone() if small and not client.backend().is_host else tensor


def download(target: torch.Tensor, source: torch.Tensor, reason: str = "read") -> None:
    """`target.copy_(source)` for a CPU target."""
    check_bounds(source)
    source = _worth_sending(source)
    array = fetch(source, reason)
    target.copy_(host_memory.borrow(array, source))


def _may_arrive_later(target: torch.Tensor, source: torch.Tensor) -> bool:
    kinds = {type(each) for each in (target, target._base) if each is not None}
    return (
        # As on CUDA, a copy to ordinary memory blocks, and programs rely on that.
        target.is_cpu
        and target.is_pinned()
        and kinds <= {torch.Tensor, Arriving}
        and startup.this_thread.block is None
        # A call that may be an error must raise now.
        and target.shape == source.shape
        and 0 not in (*target.shape, *target.stride())
        and source.dtype in FROM_TORCH
    )


def _is_at_hand(tensor: torch.Tensor) -> bool:
    _, _, value, _ = shim.inspect(tensor)
    buffer = launcher.buffers.get(value)
    is_near = client.backend().is_host or base_of(tensor).nbytes <= _SMALL_BYTES
    return is_near and buffer is not None and is_ready(buffer) and not launcher.queue


def start_download(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source, non_blocking=True)` for a CPU target."""
    if not _may_arrive_later(target, source):
        return download(target, source)
    with launcher.lock:
        arrivals.finish_ready()
        if not arrivals.unfinished and _is_at_hand(source):
            return download(target, source)
        snapshot = source.clone()  # so that the source is free to be overwritten or donated
        launcher.materialize(shim, "read", wait=False)
        _, _, value, _ = shim.inspect(snapshot)
        if value in launcher.buffers:
            launcher.buffers[value].copy_to_host_async()
        arrivals.expect(target, value, lambda: download(target, snapshot))
    return None


def item(tensor: torch.Tensor) -> Any:
    check_bounds(tensor)
    if tensor.numel() == 0:
        raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
    tensor = _worth_sending(tensor)
    array = fetch(tensor, "read")
    if TO_TORCH[array.dtype] == tensor.dtype and not tensor.is_conj() and not tensor.is_neg():
        return array.item(int(tensor.storage_offset()))
    return torch.ops.aten._local_scalar_dense(host_memory.borrow(array, tensor))
