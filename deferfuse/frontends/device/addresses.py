"""What PyTorch does by a tensor's address, where a `tpu` tensor has a name and no memory."""

from functools import wraps
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from deferfuse.record import device

_WHOLE = "_deferfuse_whole"


def whole_of(storage: torch.UntypedStorage) -> tuple[torch.UntypedStorage, int]:
    """The storage that this is a slice of, or else itself, and the byte at which it starts."""
    found: tuple[torch.UntypedStorage, int] = vars(storage).get(_WHOLE, (storage, 0))
    return found


def remember_slices() -> None:
    """A slice of a storage is a new one at an inner address. Tensors on it view the whole."""
    original = torch.UntypedStorage.__getitem__

    @wraps(original)
    def getitem(storage: torch.UntypedStorage, index: Any) -> Any:
        part = original(storage, index)
        if isinstance(index, slice) and storage.device.type == device.NAME:
            whole, start = whole_of(storage)
            vars(part)[_WHOLE] = whole, start + index.indices(storage.nbytes())[0]
        return part

    torch.UntypedStorage.__getitem__ = getitem  # type: ignore[method-assign]


def export_through_dlpack() -> None:
    """PyTorch can take a `tpu` capsule back. Any other consumer must ask for the CPU's copy."""
    describe, export = torch.Tensor.__dlpack_device__, torch.Tensor.__dlpack__

    def is_ours(tensor: torch.Tensor) -> bool:
        return not torch.overrides.has_torch_function_unary(tensor) and tensor.is_tpu  # type: ignore[attr-defined]

    @wraps(describe)
    def dlpack_device(tensor: torch.Tensor) -> Any:
        return (DLDeviceType.kDLExtDev, 0) if is_ours(tensor) else describe(tensor)

    @wraps(export)
    def dlpack(tensor: torch.Tensor, **options: Any) -> Any:
        stays = options.get("dl_device") in (None, (DLDeviceType.kDLExtDev, 0))
        # A capsule holds only an address, and a storage is found by its first.
        if is_ours(tensor) and stays and tensor.storage_offset():
            if options.get("copy") is False:
                raise BufferError(
                    "A tpu tensor that starts inside its storage can be exported only as a copy."
                )
            options["copy"] = True
        return export(tensor, **options)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign, assignment]
    torch.Tensor.__dlpack__ = dlpack  # type: ignore[method-assign, assignment]


def swap_bytes_on_the_host() -> None:
    """PyTorch swaps a storage's bytes through its address, whatever its device."""
    original = torch.UntypedStorage._byteswap

    def byteswap(storage: torch.UntypedStorage, width: int) -> None:
        if storage.device.type != device.NAME:
            return original(storage, width)
        copy = storage.cpu()
        original(copy, width)
        storage.copy_(copy)

    torch.UntypedStorage._byteswap = byteswap  # type: ignore[assignment]


def stand_in() -> None:
    remember_slices()
    export_through_dlpack()
    swap_bytes_on_the_host()
