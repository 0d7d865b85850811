"""The private names behind FlexAttention. Importing this imports Dynamo, as any call of it does."""

from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    create_fw_bw_graph,
    sdpa_dense,
    sdpa_dense_backward,
)

__all__ = ["TransformGetItemToIndex", "create_fw_bw_graph", "sdpa_dense", "sdpa_dense_backward"]

# The gradient of indexing a captured tensor.
ZEROS_AND_SCATTER: Any = torch.ops.flex_lib.zeros_and_scatter


def laid_out_as(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With the strides that a compiled graph was traced for."""
    return tensor if like.is_contiguous() else _permute_strides(tensor, like.stride())
