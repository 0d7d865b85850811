"""The values of the device's storages, whichever thread's tape they are pending on."""

from typing import Any

import numpy as np
import torch
import xxhash

from deferfuse.config import DEVICE_NAME
from deferfuse.graph.arrays import ArrayType, extent
from deferfuse.ops.dtypes import array_type
from deferfuse.record import native
from deferfuse.record.knowledge.facts import Facts
from deferfuse.record.planning.planner import described
from deferfuse.runtime.runtime import runtime

DEVICE = torch.device(DEVICE_NAME, 0)

# The tapes share their cells, so any of them answers for a storage.
tape: Any = native.shim.first_tape


def base_of(tensor: torch.Tensor) -> ArrayType:
    """The type of the value of the tensor's storage."""
    return array_type(*tape.inspect(tensor)[0])


def value_of(tensor: torch.Tensor) -> int | None:
    """The id of that value: 0 if nothing was ever written, and None while it is pending."""
    _, value, pending = tape.inspect(tensor)
    return int(value) if pending < 0 else None


def assign(tensor: torch.Tensor, kind: ArrayType, value: int, facts: Facts | None = None) -> None:
    """Equal uploads get one digest, so that a mask which is sent for every step is tested once."""
    known = None if facts is None else facts.known
    digest = xxhash.xxh3_64_intdigest(known.data) if isinstance(known, np.ndarray) else 0
    tape.assign(tensor, described(kind), value, facts, digest)


def collect() -> None:
    runtime.release(tape.collect)


def check_bounds(tensor: torch.Tensor) -> None:
    needed = (tensor.storage_offset() + extent(tensor.shape, tensor.stride())) * tensor.itemsize
    # A Python object for the storage would keep autograd from adding into it, on this call alone.
    if tensor.numel() and needed > (size := base_of(tensor).nbytes):
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} needs {needed} bytes, "
            f"but its storage has {size}."
        )
