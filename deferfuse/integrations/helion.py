"""Helion has no setting for its Pallas launcher, and its own needs private modules of TorchTPU."""

from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME


def _launch(original: Any, kernel: Any, grid: Any, *arguments: Any, **options: Any) -> Any:
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    if not any(each.device.type == DEVICE_NAME for each in tensors):
        return original(kernel, grid, *arguments, **options)
    from deferfuse.tpu.pallas.helion_launcher import launch

    return launch(kernel, grid, arguments, options)


def adapt(module: Any) -> None:
    """The code that Helion generates takes its launcher from `helion.runtime`."""
    if hasattr(module, patches.HELION.name):
        patches.HELION.wrap(_launch, module)
