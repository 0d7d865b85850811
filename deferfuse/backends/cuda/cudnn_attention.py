"""cuDNN's fused attention. Its dropout takes a fixed seed, and so cannot follow a generator."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from deferfuse.backends.cuda.flash_attention import SHORTEST
from deferfuse.compat import cudnn
from deferfuse.numerics.attention.calls import Attended, Attention, Saved, finite
from deferfuse.numerics.attention.masking import Masking
from deferfuse.numerics.floats import NARROW

_WIDEST_HEAD, _FEATURES_AT_ONCE = 128, 8
# It overflows on the least bfloat16, which models use for minus infinity. JAX masks with this too.
_LOWEST_BIAS = -(2.0**41)


def suits(call: Attention, *_: Any) -> bool:
    query, scoring, (rows, columns) = call.query, call.scoring, call.lengths
    if not isinstance(scoring, Masking) or scoring.dropout or scoring.spans:
        return False
    # It reads a mask at its full size, so a narrower one would take memory for all the scores.
    mask = scoring.mask
    takes_mask = mask is None or (
        (mask.shape[2:], mask.dtype) == (call.lengths, query.dtype)
        and not (scoring.causal or rows % 2 or columns % 2)
    )
    return (
        takes_mask
        and scoring.gain is None
        and query.dtype in NARROW
        and min(rows, columns) >= SHORTEST
        and query.shape[3] <= _WIDEST_HEAD
        and query.shape[3] % _FEATURES_AT_ONCE == 0
        and (not scoring.causal or rows == columns)
    )


def _attend(primitive: Any, call: Attention, *saved: Array, **others: Any) -> list[Array]:
    bias, lengths = call.scoring.mask, call.scoring.lengths
    if bias is not None and bias.dtype == jnp.bfloat16:
        bias = jnp.where(bias == -jnp.inf, bias, jnp.maximum(bias, _LOWEST_BIAS))
    if bias is not None and lengths is not None:
        is_key = jnp.arange(call.lengths[1], dtype=jnp.int32) < lengths[1]
        bias, lengths = jnp.where(is_key, bias, -jnp.inf), None
    lengths = lengths and [jnp.broadcast_to(each.ravel(), len(call.query)) for each in lengths]
    arrays = call.query, call.key, call.value
    return cudnn.attend(
        primitive, arrays, bias, lengths, saved, call.scoring.causal, call.scale, **others
    )


def forward(call: Attention) -> Attended:
    output, log_total = _attend(cudnn.FORWARD, call, is_training=True)
    return Attended(output, log_total)


def backward(call: Attention, saved: Saved) -> list[Array]:
    return _attend(cudnn.BACKWARD, call, finite(saved.log_total), saved.output, saved.gradient)
