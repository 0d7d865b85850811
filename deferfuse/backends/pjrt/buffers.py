"""Moves arrays between the host and the device."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from deferfuse import spans
from deferfuse.backends import hollow
from deferfuse.backends.pjrt import client
from deferfuse.compat import jax_internals
from deferfuse.compat.jax_internals import xla_client
from deferfuse.graph.arrays import ArrayType

Buffer = Any  # a jax.Array on one device, with the methods that its public type leaves out
DeviceError = jax.errors.JaxRuntimeError

# Without these an upload on the CPU may share the host's memory, or read it later.
_COPY_NOW = xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
_SHARE = xla_client.HostBufferSemantics.ZERO_COPY
_MOST_STAGED_BYTES = 2**27


class _Memory:
    """`Tensor.numpy()` would mark the user's storage as shared, and refuses bfloat16."""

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


@cache
def sharding() -> Any:
    return jax.sharding.SingleDeviceSharding(client.device())


@lru_cache(maxsize=4096)
def _placement(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, Any, list[Any]]:
    return jax.core.ShapedArray(shape, dtype), sharding(), [client.device()]


def use_device(device: Any) -> None:
    """From now on, put buffers on `device`."""
    client.adopt(device)
    sharding.cache_clear()
    _placement.cache_clear()
    _view_of.cache_clear()


def _put(array: np.ndarray, semantics: Any) -> Buffer:
    abstract, placed, devices = _placement(array.shape, array.dtype)
    copies = semantics is _COPY_NOW
    return xla_client.batched_device_put(
        abstract, placed, [array], devices, True, copies, semantics, True
    )


def upload(array: np.ndarray, blocks: bool = True) -> Buffer:
    """Copy `array` to the device. The host may change it as soon as this returns.

    PjRt is left to send a copy on the host in its own time, unless that is large and it `blocks`.
    """
    if hollow.is_on():
        return hollow.HollowBuffer.of(array)
    with spans.span("transfer_to_device"):
        if not client.backend().is_host and (not blocks or array.nbytes <= _MOST_STAGED_BYTES):
            return _put(array.copy(), _SHARE)
        return _put(array, _COPY_NOW)


@lru_cache(maxsize=8192)
def _view_of(address: int, kind: ArrayType) -> Buffer | None:
    """It owns nothing and keeps no copy, so it serves whatever next lies at that address."""
    buffer = _put(array_at(None, address, kind), _SHARE)
    # PjRt copies memory that is not aligned as it likes.
    return buffer if buffer.block_until_ready().unsafe_buffer_pointer() == address else None


def borrow(address: int, kind: ArrayType) -> Buffer:
    """Host memory as a buffer, which must never be donated, and may be that very memory."""
    view = _view_of(address, kind) if client.backend().is_host and not hollow.is_on() else None
    return upload(array_at(None, address, kind)) if view is None else view


_prefetched: WeakValueDictionary[int, Buffer] = WeakValueDictionary()


def prefetch(buffer: Buffer) -> None:
    """Start a download. The buffer keeps that copy, so it should be one that is soon dropped."""
    buffer.copy_to_host_async()
    _prefetched[id(buffer)] = buffer


def download(buffer: Buffer) -> np.ndarray:
    """Wait for `buffer`. On the CPU the result is a view that blocks donation while it lives."""
    if not isinstance(buffer, jax_internals.ArrayImpl):
        return buffer.read()  # it has only a shape, or is part of a pack
    # On the CPU this raises if the buffer could not be allocated, where reading it would abort.
    if spans.enabled or client.backend().is_host:
        with spans.span("wait"):
            buffer.block_until_ready()
    with spans.span("transfer_to_host"):
        return np.asarray(jax_internals.to_numpy(buffer, id(buffer) in _prefetched), order="C")


def is_ready(buffer: Buffer) -> bool:
    return bool(buffer.is_deleted() or buffer.is_ready())


def wait_for(launched: Iterable[Buffer]) -> Exception | None:
    """Wait for them all, and return the error of the first whose launch failed."""
    first = None
    for buffer in launched:
        try:
            if not buffer.is_deleted():
                buffer.block_until_ready()
        except DeviceError as error:
            first = first or error
    return first


def result_handler(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    abstract, placed, _ = _placement(shape, dtype)
    return jax_internals.result_handler(abstract, placed)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or "RESOURCE_EXHAUSTED" in str(error)
        or "Out of memory" in str(error)
    )


def layout_of(buffer: Buffer) -> tuple[list[int], list[list[int]]]:
    """Its axes from the innermost, and its tiles. A part of a pack lies in the plain order."""
    if not isinstance(buffer, jax.Array):
        return list(reversed(range(len(buffer.shape)))), []
    array: Any = buffer
    layout = array.format.layout
    return list(reversed(layout.major_to_minor)), [*map(list, layout.tiling or ())]
