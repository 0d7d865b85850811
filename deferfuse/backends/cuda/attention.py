"""cuDNN's fused attention. Arrays are (batch, head, position, feature)."""

import jax.numpy as jnp
from jax import Array

from deferfuse.compat import cudnn

_WIDEST_HEAD, _FEATURES_AT_ONCE = 128, 8


def suits(query: Array, key: Array, value: Array, mask: Array | None, causal: bool) -> bool:
    """It takes no mask here, since a row that is all masked must give zeros."""
    return (
        mask is None
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and query.shape[3] == value.shape[3] <= _WIDEST_HEAD
        and query.shape[3] % _FEATURES_AT_ONCE == 0
        and (not causal or query.shape[2] == key.shape[2])
    )


def forward(causal: bool, scale: float, query: Array, key: Array, value: Array) -> list[Array]:
    """The output, and the logarithm of each row's total."""
    return cudnn.attend(cudnn.FORWARD, (query, key, value), (), causal, scale, is_training=True)


def backward(causal: bool, scale: float, *arrays: Array) -> list[Array]:
    """`arrays` are the forward's three, then its logarithms, its output and that one's gradient."""
    return cudnn.attend(cudnn.BACKWARD, arrays[:3], arrays[3:], causal, scale)
