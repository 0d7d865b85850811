"""Has transformers' `generate_batch` size its cache from the device's memory."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import registration
from deferfuse.record import startup


def _memory(original: Callable[[], Any]) -> Any:
    """The device, its bytes, and those that are reserved and allocated."""
    if not startup.is_started():
        return original()
    # It imports JAX, which a program that never uses the device is spared.
    from deferfuse.backends.pjrt import client

    registration.synchronize()
    used = client.total_memory() - client.free_memory()
    return torch.device(DEVICE_NAME), client.total_memory(), used, used


def adapt(module: ModuleType) -> None:
    # Later releases have moved it to a second module.
    if hasattr(module, patches.BATCHING_MEMORY.name):
        patches.BATCHING_MEMORY.wrap(_memory, module)
