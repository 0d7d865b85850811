"""Helion has no setting for its Pallas launcher, and its own needs private modules of TorchTPU."""

from typing import Any

import torch

from deferfuse.record import device


def adapt(runtime: Any) -> None:
    """The code that Helion generates takes its launcher from `helion.runtime`."""
    original = getattr(runtime, "default_pallas_launcher", None)
    if original is None:
        return

    def launcher(kernel: Any, grid: Any, *arguments: Any, **options: Any) -> Any:
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        if not any(each.device.type == device.NAME for each in tensors):
            return original(kernel, grid, *arguments, **options)
        from deferfuse.tpu.pallas.helion_launcher import launch

        return launch(kernel, grid, arguments, options)

    runtime.default_pallas_launcher = launcher
