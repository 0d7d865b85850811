"""Array types for CPU storages, and CPU tensors that view other memory."""

import numpy as np
import torch

from deferfuse.compat.torch_internals import storage_at, viewed_by, with_signs_of
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.ops.dtypes import BYTE, FROM_TORCH


def type_for(tensor: torch.Tensor, size: int) -> ArrayType:
    """The array type for the `size` bytes of the tensor's storage."""
    dtype = FROM_TORCH.get(tensor.dtype)
    if dtype is None or size % dtype.itemsize:
        return ArrayType((size,), BYTE)
    flat = ArrayType((size // dtype.itemsize,), dtype)
    for each in (tensor, viewed_by(tensor)):
        if each is not None and each.dtype == tensor.dtype:
            view = View(0, dtype, tuple(each.shape), each.stride())
            if view.covers(flat):
                return view.own_base()
    return flat


def borrow(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """A CPU tensor that views `array` as `like` views its storage. It must not outlive `array`."""
    address = array.__array_interface__["data"][0]
    return view_like(storage_at(address, array.nbytes), like, int(like.storage_offset()))


def view_like(storage: torch.UntypedStorage, like: torch.Tensor, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device).set_(
        storage, offset, like.shape, like.stride()
    )
    return with_signs_of(tensor, like)
