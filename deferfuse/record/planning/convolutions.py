"""The results of a large convolution, whose layout a miniature would not show.

The CPU picks its kernel by the sizes, and the kernel decides the layout.
"""

from typing import Any

import torch

from deferfuse.compat.torch_internals import convolution_backend, convolution_memory_format
from deferfuse.graph.arrays import Sizes
from deferfuse.record.planning.trials import Geometry, Outcome, Trial

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


def _output_shape(named: dict[str, Any]) -> Sizes:
    source, weight = named["input"].shape, named["weight"].shape
    sizes = [source[0], weight[1] * named["groups"] if named["transposed"] else weight[0]]
    for size, kernel, stride, padding, dilation, extra in zip(
        source[2:], weight[2:], *(named[name] for name in _PER_AXIS), strict=True
    ):
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        if named["transposed"]:
            sizes.append((size - 1) * stride + reach + extra)
        else:
            sizes.append((size - reach) // stride + 1)
    return tuple(sizes)


def _memory_format(named: dict[str, Any]) -> torch.memory_format:
    """Raises for sizes that do not fit each other. No memory is touched."""
    source, weight = (
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cpu")
        for each in (named["input"], named["weight"])
    )
    stride, padding, dilation, extra = (list(named[name]) for name in _PER_AXIS)
    if source.dim() == 3:
        # The CPU gives a contiguous copy of the input a height of 1.
        source = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    backend = convolution_backend(
        *(source, weight, None, stride, padding, dilation),
        *(named["transposed"], extra, named["groups"], None),
    )
    if source.dim() == 3:
        source, weight = source.unsqueeze(2), weight.unsqueeze(2)
    return convolution_memory_format(source, weight, backend)


def infer(trial: Trial) -> Outcome | None:
    """None for a call that is unusual or wrong, which the CPU should see for itself."""
    named = trial.operator.named(trial.values)
    source, weight, bias = named["input"], named["weight"], named.get("bias")
    dtype, axes = source.dtype, source.dim() - 2
    usual = all(each.dtype == dtype and each.numel() for each in trial.tensors)
    if trial.operator.outs or not usual or dtype not in _FLOATS:
        return None
    named |= {name: list(named[name]) * axes for name in _PER_AXIS if len(named[name]) == 1}
    memory_format, shape = _memory_format(named), _output_shape(named)
    extras = zip(named["output_padding"], named["stride"], named["dilation"], strict=True)
    if min(shape) < 1 or any(extra >= max(others) for extra, *others in extras):
        return None
    if bias is not None and bias.shape != shape[1:2]:
        return None

    def laid_out(sizes: Sizes) -> Geometry:
        lifted = (*sizes[:2], 1, sizes[2]) if axes == 1 else sizes
        like = torch.empty(lifted, dtype=dtype, device="meta", memory_format=memory_format)
        return Geometry.of(like.squeeze(2) if axes == 1 else like)

    if "grad_output" not in named:
        return Outcome([laid_out(shape)], [])
    if named["grad_output"].shape != shape:
        return None
    gradients = laid_out(source.shape), laid_out(weight.shape), Geometry(dtype, shape[1:2], (1,))
    wanted = zip(gradients, named["output_mask"], strict=True)
    return Outcome([gradient if is_wanted else None for gradient, is_wanted in wanted], [])
