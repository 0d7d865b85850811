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
# A bias, and for queries and keys each their lengths, offsets and page tables.
_UNUSED_OPERANDS = 7


def attend(
    primitive: Any,
    inputs: Sequence[Array],
    saved: Sequence[Array],
    causal: bool,
    scale: float,
    **others: Any,
) -> list[Array]:
    results = primitive.bind(
        *inputs,
        *[jnp.zeros(0, inputs[0].dtype)] * _UNUSED_OPERANDS,
        *saved,
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK,
        layout=fused.AttentionLayout.BNTH.value,
        sliding_window_length=None,
        **others,
    )
    return list(results)
