"""Result shapes for Dynamo, where PyTorch's own rule refuses calls that the device takes."""

from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME


def _grouped_mm(
    mode: Any,
    op: Any,
    first: torch.Tensor,
    second: torch.Tensor,
    offsets: torch.Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    """The meta kernel knows only bfloat16. Transformers' experts count on any dtype on a TPU."""
    offsets = keywords.get("offs", offsets)
    ranks = first.dim(), second.dim()
    is_ours = first.device.type == DEVICE_NAME and first.dtype != torch.bfloat16
    if not is_ours or not {*ranks} <= {2, 3} or (offsets is None) != (ranks == (3, 3)):
        return NotImplemented
    groups = first.shape[:1] if offsets is None else offsets.shape if ranks == (2, 2) else ()
    return first.new_empty(*groups, first.shape[-2], second.shape[-1])


def register() -> None:
    grouped_mm = torch.ops.aten._grouped_mm.default
    patches.FAKE_KERNELS.current()(lambda op: op is grouped_mm)(_grouped_mm)
