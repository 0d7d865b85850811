"""A CPU has no product of float8, so the operands are scaled first, for one product of float32."""

import jax.numpy as jnp
from jax import Array

from deferfuse.numerics.floats import SCALED_BLOCK


def product_of_widened(left: Array, right: Array, left_scale: Array, right_scale: Array) -> Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    if len(left_scale) == 1:
        return jnp.matmul(left, right) * left_scale[0] * right_scale[0]
    blocks = jnp.arange(left.shape[1], dtype=jnp.int32) // SCALED_BLOCK
    # As a weight lies in memory, with its sum along its rows.
    columns = right.T * right_scale[blocks, 0].T
    return jnp.matmul(left * left_scale[blocks, :, 0].T, columns.T)
