"""`splash_sdpa`, by the device's own attention."""

import torch
from torch import Tensor

# They tune TorchTPU's kernel, and change no value.
_TUNING = (
    *("block_q", "block_kv", "block_dkv", "block_kv_compute", "block_q_dkv", "block_kv_dkv"),
    *("block_kv_dkv_compute", "block_q_dq", "block_kv_dq", "use_fused_bwd_kernel", "use_vmap_bwd"),
    *("q_layout", "k_layout", "v_layout"),
)


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    **tuning: object,
) -> Tensor:
    """With a window, a query sees its own position and that many before it, causal or not."""
    if unknown := [name for name in tuning if name not in _TUNING]:
        raise TypeError(f"splash_sdpa() got an unexpected keyword argument {unknown[0]!r}")
    window = local_window_size
    if window is not None and window < 0:
        raise ValueError(f"local_window_size must not be negative, but got {window}.")
    if window is None or window >= q.shape[-2] - 1:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal or window is not None, scale=scale, enable_gqa=enable_gqa
        )
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def is_near(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (column <= row) & (row - column <= window)

    mask = create_block_mask(is_near, None, None, q.shape[-2], k.shape[-2], q.device)
    return flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=enable_gqa)
