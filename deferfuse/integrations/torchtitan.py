"""TorchTitan finds the device by itself. Its release 0.3 counts on two things of torch 2.14's."""

import warnings
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from deferfuse.compat import patches


def _set_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
    chosen = group or dist.group.WORLD
    assert chosen is not None
    chosen.set_timeout(timeout)


def _shard_with_dtensors(check: Callable[[Any], None], parallelism: Any) -> None:
    if parallelism.spmd_backend == "spmd_types":
        warnings.warn(
            "TorchTitan's spmd_backend is partial_dtensor here, since FSDP takes spmd_types only "
            "from torch 2.14 on.",
            stacklevel=1,
        )
        parallelism.spmd_backend = "partial_dtensor"
    check(parallelism)


def adapt(module: ModuleType) -> None:
    if torch.__version__ < "2.14":
        patches.GROUP_TIMEOUT.supply(_set_timeout)
        patches.TITAN_BACKEND.wrap(_shard_with_dtensors, module)
