"""`torch.tpu.amp`, as `torch.cuda.amp` has it, but with bfloat16 as the default dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from deferfuse.config import DEVICE_NAME

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd: Callable[..., Any] = partial(torch.amp.custom_fwd, device_type=DEVICE_NAME)
custom_bwd: Callable[..., Any] = partial(torch.amp.custom_bwd, device_type=DEVICE_NAME)


def autocast(
    enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast(DEVICE_NAME, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(DEVICE_NAME, *arguments, **options)
