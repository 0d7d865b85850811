"""Whether there is a device, and which. Importing this imports no jax."""

import os

import torch

from deferfuse import config

is_registered = False  # with a shim that works
active_in: int | None = None  # the process that first used it


def is_active() -> bool:
    return active_in == os.getpid()


def is_own_index(index: int) -> bool:
    """Whether `tpu:index` is this process's device, which CUDA scripts call by their local rank."""
    if index <= 0:
        return True
    local_rank = config.local_rank()
    if (
        local_rank is None
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        return index == torch.distributed.get_rank()
    return index == local_rank
