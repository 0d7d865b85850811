"""`optimization_barrier`, which holds in the backward pass too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deferfuse.tpu.devices import require_on_device


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.deferfuse.optimization_barrier(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.deferfuse.optimization_barrier(gradients))


def optimization_barrier(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Equal tensors. XLA moves, fuses and shares nothing across them."""
    if isinstance(inputs, Tensor):
        raise TypeError("optimization_barrier takes a list of tensors, not a tensor.")
    require_on_device("optimization_barrier", *inputs)
    return list(_Barrier.apply(*inputs)) if inputs else []
