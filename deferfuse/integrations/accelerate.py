"""Joins the processes that torchrun starts for Accelerate, and so for Hugging Face's Trainer.

Accelerate has a fixed list of devices that can be distributed. On any other, each process would
silently train alone. Its kind for CPU clusters is the one that assumes nothing about the device.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device.request import is_default


def adapt(module: ModuleType) -> None:
    kinds = module.DistributedType

    def prepare_backend(
        original: Callable[..., Any], state: Any, cpu: bool = False, *arguments: Any, **options: Any
    ) -> Any:
        backend, kind = original(state, cpu, *arguments, **options)
        is_settled = cpu or kind != kinds.NO or state.device is not None or not is_default()
        if is_settled or config.local_rank() is None or config.world_size() <= 1:
            return backend, kind
        state.device = torch.device(DEVICE_NAME, 0)
        return backend or config.BACKEND_NAME, kinds.MULTI_CPU

    patches.ACCELERATE.wrap(prepare_backend, module)
