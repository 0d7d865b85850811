"""Lets `nn.DataParallel` move its inputs to the one device, and their gradients back."""

from collections.abc import Callable
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.frontends.device.tape import DEVICE


def _scatter(original: Callable[..., Any], tensor: torch.Tensor, *rest: Any, **options: Any) -> Any:
    # Where PyTorch can use a GPU, DataParallel has chosen that.
    is_ours = not torch.cuda.is_available() and rest and list(rest[0] or ()) == [DEVICE.index]
    return (tensor.to(DEVICE),) if is_ours else original(tensor, *rest, **options)


def _gather(original: Callable[..., Any], tensors: Any, *rest: Any, **options: Any) -> Any:
    if len(tensors) != 1 or tensors[0].device != DEVICE or len(rest) != 2:
        return original(tensors, *rest, **options)
    return tensors[0].cpu() if rest[1] in (-1, "cpu") else tensors[0]


def install() -> None:
    patches.SCATTER.wrap(_scatter)
    patches.GATHER.wrap(_gather)
