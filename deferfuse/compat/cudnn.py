"""JAX's primitives for cuDNN's attention.

Its public function has no backward half of its own, and asks this machine for cuDNN's version.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

FORWARD = fused._dot_product_attention_fwd_p
BACKWARD = fused._dot_product_attention_bwd_p
_MASKS = {
    (False, False): fused.MaskType.NO_MASK,
    (True, False): fused.MaskType.CAUSAL,
    (False, True): fused.MaskType.PADDING,
    (True, True): fused.MaskType.PADDING_CAUSAL,
}


def attend(
    primitive: Any,
    inputs: Sequence[Array],
    bias: Array | None,
    lengths: Sequence[Array] | None,
    saved: Sequence[Array],
    causal: bool,
    scale: float,
    **others: Any,
) -> list[Array]:
    """`lengths` are each batch entry's counts of queries and of keys.

    The arrays have heads before tokens. But models keep a token's heads together in memory, and so
    cuDNN gets them in that order: these transposes then cancel the model's own.
    """

    def swapped(arrays: Sequence[Array]) -> list[Array]:
        return [each.swapaxes(1, 2) if each.ndim == 4 else each for each in arrays]

    unused = jnp.zeros(0, inputs[0].dtype)
    results = primitive.bind(
        *swapped(inputs),
        unused if bias is None else bias,
        *(lengths or [unused] * 2),
        *[unused] * 4,  # for queries and keys, their offsets and their page tables
        *swapped(saved),
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(bias is not None, False),
        mask_type=_MASKS[causal, lengths is not None],
        layout=fused.AttentionLayout.BTNH.value,
        sliding_window_length=None,
        **others,
    )
    return swapped(results)
