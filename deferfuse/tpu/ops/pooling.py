"""Max pooling with no indices. Those of PyTorch's own ops are dead, and so are not computed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Sizes = Sequence[int]


def _pair(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def forward(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> Tensor:
        pool = getattr(torch, f"max_pool{rank}d")
        result: Tensor = pool(input, kernel_size, stride, padding, dilation, ceil_mode)
        return result

    def backward(
        grad_output: Tensor,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> Tensor:
        window: Any = kernel_size, stride, padding, dilation, ceil_mode
        _, indices = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")(input, *window)
        if grad_output.shape != indices.shape:
            raise RuntimeError(
                f"max_pool{rank}d_backward expected grad_output of size {list(indices.shape)}, "
                f"but got {list(grad_output.shape)}."
            )
        zeros = torch.zeros_like(input).flatten(-rank)
        spread = zeros.scatter_add(-1, indices.flatten(-rank), grad_output.flatten(-rank))
        return spread.reshape(input.shape)

    return forward, backward


max_pool1d, max_pool1d_backward = _pair(1)
max_pool2d, max_pool2d_backward = _pair(2)
max_pool3d, max_pool3d_backward = _pair(3)
