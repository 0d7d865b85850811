"""Copies between CPU tensors and `tpu` tensors."""

import math
from typing import Any

import numpy as np
import torch

from deferfuse.graph.arrays import ArrayType, dense_order, extent
from deferfuse.ops.dtypes import BYTE, FROM_TORCH, TO_TORCH
from deferfuse.record import device, host_memory
from deferfuse.runtime.launcher import launcher
from deferfuse.xla import client

shim = device.require_shim()
DEVICE = torch.device(device.NAME, 0)

# Pending ops keep the batches that they read alive. This many uploaded bytes end a region.
MOST_HELD_BYTES = 2**30
_MOST_NUMPY_AXES = 64
_held = {"since": 0, "bytes": 0}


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
    recorded, pending = shim.counts()
    if _held["since"] != recorded - pending or not pending:
        _held.update(since=recorded - pending, bytes=0)
    _held["bytes"] += array.nbytes
    if pending and _held["bytes"] > MOST_HELD_BYTES:
        launcher.materialize(shim, "memory")
    launcher.collect(shim)
    shim.assign(tensor, (array.shape, TO_TORCH[array.dtype]), launcher.upload(array))


def fetch(tensor: torch.Tensor, reason: str) -> np.ndarray:
    """The value of the tensor's whole storage. It may be a view of the device's memory."""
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
    return tensor.clone() if small and client.platform() != "cpu" else tensor


def download(target: torch.Tensor, source: torch.Tensor, reason: str = "read") -> None:
    """`target.copy_(source)` for a CPU target."""
    check_bounds(source)
    source = _worth_sending(source)
    array = fetch(source, reason)
    target.copy_(host_memory.borrow(array, source))


def item(tensor: torch.Tensor) -> Any:
    check_bounds(tensor)
    if tensor.numel() == 0:
        raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
    tensor = _worth_sending(tensor)
    array = fetch(tensor, "read")
    if TO_TORCH[array.dtype] == tensor.dtype and not tensor.is_conj() and not tensor.is_neg():
        return array.item(int(tensor.storage_offset()))
    return torch.ops.aten._local_scalar_dense(host_memory.borrow(array, tensor))
