"""The loaded shim, which the device and the blocks share. Importing this imports no jax."""

from typing import Any

from deferfuse.compat import patches
from deferfuse.errors import DeviceUnavailableError
from deferfuse.record import shim as builder

# What an entry point does with memory, as csrc/entry_points.h numbers it.
READS, WRITES, EXPORTS, ADDRESSES = range(4)
# These call `data_ptr()` to find tied weights, or to copy bytes there and then. Any other caller
# may keep the address, so a block must treat that memory as shared from then on.
_COMPARERS = "torch deferfuse transformers accelerate peft diffusers safetensors huggingface_hub"

shim: Any = None
failure: DeviceUnavailableError | None = None


def load() -> None:
    global shim, failure
    try:
        shim = builder.load()
    except DeviceUnavailableError as error:
        failure = error
    else:
        shim.name_comparers(_COMPARERS.split())
        guard(patches.EXPORTERS, EXPORTS)
        guard(patches.ADDRESSES, ADDRESSES)


def guard(entry_points: list[patches.Patch], use: int) -> None:
    for patch in entry_points:
        # The oldest release of PyTorch lacks some.
        if hasattr(patch.owner(), patch.name):
            shim.guard_entry_point(patch.current(), use)
