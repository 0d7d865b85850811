"""Moves arrays between the host and the device."""

from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np

from deferfuse.backends.pjrt import client
from deferfuse.compat import jax_internals
from deferfuse.compat.jax_internals import xla_client

Buffer = Any  # a jax.Array on one device, with the methods that its public type leaves out
DeviceError = jax.errors.JaxRuntimeError

# Without these an upload on the CPU may share the host's memory, or read it later.
_COPY_NOW = xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL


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


def upload(array: np.ndarray) -> Buffer:
    """Copy `array` to the device. The host may change it as soon as this returns."""
    abstract, placed, devices = _placement(array.shape, array.dtype)
    buffer: Buffer = xla_client.batched_device_put(
        abstract, placed, [array], devices, True, True, _COPY_NOW, True
    )
    return buffer


def download(buffer: Buffer) -> np.ndarray:
    """Wait for `buffer`. On the CPU the result is a view that blocks donation while it lives."""
    return np.asarray(jax_internals.to_numpy(buffer), order="C")


def result_handler(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    abstract, placed, _ = _placement(shape, dtype)
    return jax_internals.result_handler(abstract, placed)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or "RESOURCE_EXHAUSTED" in str(error)
        or "Out of memory" in str(error)
    )
