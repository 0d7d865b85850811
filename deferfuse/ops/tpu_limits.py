"""Declines the linear algebra and transforms that the TPU's compiler refuses or aborts on."""

from collections.abc import Callable

import torch

from deferfuse.ops.registry import Arguments
from deferfuse.xla.client import planning_platform

DOUBLES = (torch.float64, torch.complex128)


def off_tpu(arguments: Arguments) -> bool:
    return planning_platform() != "tpu"


def off_tpu_for(*refused: torch.dtype) -> Callable[[Arguments], bool]:
    """An `accepts` that, on a TPU, declines calls with a tensor of one of these dtypes."""

    def accepts(arguments: Arguments) -> bool:
        tensors = (each for each in arguments.values() if isinstance(each, torch.Tensor))
        return off_tpu(arguments) or not any(each.dtype in refused for each in tensors)

    return accepts
