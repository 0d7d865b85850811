"""Where a script leaves it to transformers to find CUDA, which as a library hears of none."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.compat.imports import when_imported
from deferfuse.config import DEVICE_NAME


def _place(original: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
    device, model = options.get("device"), options.get("model", next(iter(arguments), None))
    if device is None and getattr(model, "hf_device_map", None) is None:
        options["device"] = torch.device(DEVICE_NAME, 0)
    elif isinstance(device, int) and device >= 0:
        options["device"] = torch.device(DEVICE_NAME, device)
    original(self, *arguments, **options)


def _allow_tf32(module: ModuleType) -> None:
    patches.HAS_TF32.replace(lambda _: lambda: True, module)


def install() -> None:
    when_imported(
        {
            patches.PIPELINES.module: lambda module: patches.PIPELINES.wrap(_place, module),
            patches.HAS_TF32.module: _allow_tf32,
        }
    )
