"""The ops of `nn.SyncBatchNorm`. PyTorch has them only for CUDA, so there is no fallback."""

import torch
from torch import Tensor

from deferfuse.ops.registry import aten, rewrite


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_axes(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along_channels(vector: Tensor, batch: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (batch.dim() - 2))


@rewrite(aten.batch_norm_stats.default)
def stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(batch), _other_axes(batch), correction=0)
    return mean, (variance + eps).rsqrt()


@rewrite(aten.batch_norm_gather_stats_with_counts.default)
def gather_stats(
    batch: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`means` and `scales`, which are inverse deviations, have a row for each rank."""
    counts = counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((scales.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
    if running_variance is not None:
        unbiased = variance * total / (total - 1)
        running_variance.copy_(running_variance * (1 - momentum) + unbiased * momentum)
    return mean, (variance + eps).rsqrt()


@rewrite(aten.batch_norm_elemt.default)
def normalize(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    eps: float,
) -> Tensor:
    scale = scale if weight is None else scale * weight
    result = (batch - _along_channels(mean, batch)) * _along_channels(scale, batch)
    return (result if bias is None else result + _along_channels(bias, batch)).to(batch.dtype)


@rewrite(aten.batch_norm_backward_reduce.default)
def backward_sums(
    gradient: Tensor, batch: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    gradient, axes = _wide(gradient), _other_axes(batch)
    plain = gradient.sum(axes)
    centred = (gradient * (batch - _along_channels(mean, batch))).sum(axes)
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centred, (centred * scale).to(dtype), plain.to(dtype, copy=True)


@rewrite(aten.batch_norm_backward_elemt.default)
def backward_input(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    vectors = mean, plain / total, centred * scale.square() / total
    mean, shift, slope = (_along_channels(vector, batch) for vector in vectors)
    factor = _along_channels(scale if weight is None else scale * weight, batch)
    return ((gradient - shift - (batch - mean) * slope) * factor).to(batch.dtype)
