"""Views the memory of CPU tensors as NumPy arrays, and the other way round, without copying."""

from typing import Any

import numpy as np
import torch

from deferfuse.graph.arrays import ArrayType, View
from deferfuse.ops.dtypes import BYTE, FROM_TORCH


class _Memory:
    """`Tensor.numpy()` would mark the user's storage as not resizable, and refuses bfloat16."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def array_at(owner: object, address: int, kind: ArrayType) -> np.ndarray:
    if kind.size == 0:
        return np.empty(kind.shape, kind.dtype)
    return np.asarray(_Memory(owner, address, kind.nbytes)).view(kind.dtype).reshape(kind.shape)


def type_for(tensor: torch.Tensor, size: int) -> ArrayType:
    """The array type for the `size` bytes of the tensor's storage."""
    dtype = FROM_TORCH.get(tensor.dtype)
    if dtype is None or size % dtype.itemsize:
        return ArrayType((size,), BYTE)
    flat = ArrayType((size // dtype.itemsize,), dtype)
    for each in (tensor, tensor._base):
        if each is not None and each.dtype == tensor.dtype:
            view = View(0, dtype, tuple(each.shape), each.stride())
            if view.covers(flat):
                return view.own_base()
    return flat


def borrow(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """A CPU tensor that views `array` as `like` views its storage. It must not outlive `array`."""
    address = array.__array_interface__["data"][0]
    storage: Any = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), array.nbytes
    )
    return view_like(storage, like, int(like.storage_offset()))


def view_like(storage: torch.UntypedStorage, like: torch.Tensor, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device).set_(
        storage, offset, like.shape, like.stride()
    )
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor
