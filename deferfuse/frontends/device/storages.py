"""Ops that resize a `tpu` tensor's storage, or give it another."""

from collections.abc import Sequence

import torch

from deferfuse.compat.torch_internals import Key, call_kernel, unobserved
from deferfuse.frontends.device import addresses, transfers
from deferfuse.frontends.device.tape import DEVICE, base_of, tape, value_of
from deferfuse.graph.arrays import dense_strides, extent
from deferfuse.ops.dtypes import BYTE, FROM_TORCH, TO_TORCH
from deferfuse.ops.registry import aten
from deferfuse.record import host_memory

_SET_STORAGE = aten.set_.source_Storage_storage_offset


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype, length: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=DEVICE)
    return call_kernel(_SET_STORAGE, Key.CPU, tensor, storage, 0, [length], [1])


def resize_storage(tensor: torch.Tensor, size: int, like: torch.Tensor | None = None) -> None:
    """Give the tensor's storage `size` bytes, keeping what fits. `like` is its next view."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        raise RuntimeError("Trying to resize storage that is not resizable")
    kept = min(storage.nbytes(), size) if value_of(tensor) != 0 else 0
    dtype = TO_TORCH[base_of(tensor).dtype]
    if like is not None and not kept:
        kind = host_memory.type_for(like, size)
        replacement = torch.empty(kind.shape, dtype=TO_TORCH[kind.dtype], device=DEVICE)
    else:
        dtype = torch.uint8 if size % dtype.itemsize else dtype
        replacement = torch.empty(size // dtype.itemsize, dtype=dtype, device=DEVICE)
    if kept:
        length = kept // dtype.itemsize
        replacement[:length].copy_(_flat(storage, dtype, length))
    tape.swap_storage(tensor, replacement)


def resize_whole(whole: torch.Tensor, size: int) -> None:
    """What the shim calls for `UntypedStorage.resize_`."""
    with unobserved():
        resize_storage(whole, size)


def _bytes_needed(like: torch.Tensor, offset: int) -> int:
    return (offset + extent(like.shape, like.stride())) * like.itemsize if like.numel() else 0


def _make_room(owner: torch.Tensor, like: torch.Tensor, offset: int) -> None:
    size = _bytes_needed(like, offset)
    if size > owner.untyped_storage().nbytes():
        resize_storage(owner, size, like)


def resize(
    tensor: torch.Tensor, sizes: Sequence[int], memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    like = torch.empty(0, dtype=tensor.dtype, device="meta").resize_(
        sizes, memory_format=memory_format
    )
    # The CPU kernel keeps the strides when the sizes stay, and would touch memory only to grow it.
    if like.shape != tensor.shape or memory_format is not None:
        _make_room(tensor, like, int(tensor.storage_offset()))
    else:
        _make_room(tensor, tensor, int(tensor.storage_offset()))
    return call_kernel(aten.resize_.default, Key.CPU, tensor, sizes, memory_format=memory_format)


def resize_strided(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
    like = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")
    _make_room(tensor, like, int(tensor.storage_offset()))
    tensor.as_strided_(sizes, strides)


def _adopt_dtype(tensor: torch.Tensor) -> None:
    """`torch.load` sends bytes, and only then names their dtype. Each op would convert them."""
    base = base_of(tensor)
    if (
        value_of(tensor)
        and base.dtype == BYTE
        and base.ndim == 1
        and FROM_TORCH.get(tensor.dtype, BYTE).itemsize > 1
    ):
        kind = host_memory.type_for(tensor, base.nbytes)
        if kind.dtype != BYTE:
            transfers.store(tensor, transfers.fetch(tensor).view(kind.dtype).reshape(kind.shape))


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    sizes: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    if storage.device != tensor.device:
        raise RuntimeError(
            f"Attempted to set the storage of a tensor on {tensor.device} "
            f"to a storage on {storage.device}."
        )
    if offset < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {offset}")
    strides = strides or dense_strides(sizes, range(len(sizes)))
    like = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")
    whole, start = addresses.whole_of(storage)
    if whole is not storage:
        if start % tensor.itemsize or _bytes_needed(like, offset) > storage.nbytes():
            raise RuntimeError(
                f"A {tensor.dtype} tensor of shape {tuple(sizes)} does not fit, or is not aligned, "
                f"in bytes {start} to {start + storage.nbytes()} of a storage."
            )
        storage, offset = whole, offset + start // tensor.itemsize
    _make_room(_flat(storage, torch.uint8, 0), like, offset)
    call_kernel(_SET_STORAGE, Key.CPU, tensor, storage, offset, sizes, strides)
    _adopt_dtype(tensor)
    return tensor


def set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return set_storage(
        tensor, torch.empty(0, dtype=tensor.dtype, device=DEVICE).untyped_storage(), 0, [0], [1]
    )
