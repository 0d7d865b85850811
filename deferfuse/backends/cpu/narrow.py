"""Products of float8. A CPU has none, so their operands are widened to float32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.numerics.floats import SCALED_BLOCK


def _widened(array: Array) -> Array:
    """XLA converts float8 one element at a time. Moved into a float16, it takes one instruction."""
    if array.dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        return array.astype(np.float32)
    bits = lax.bitcast_convert_type(array, np.int8).astype(np.int16)
    if array.dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(bits << 8, np.float16).astype(np.float32)
    # The sign fills the top two bits, of which the second belongs to float16's wider exponent.
    value = lax.bitcast_convert_type(bits << 7 & ~0x4000, np.float16).astype(np.float32) * 256
    return jnp.where(bits & 0x7F == 0x7F, np.nan, value)


def scaled_product(left: Array, right: Array, left_scale: Array, right_scale: Array) -> Array:
    # As a weight lies in memory, with its sum along its rows.
    left, columns = _widened(left), _widened(right.T)
    if len(left_scale) == 1:
        return jnp.matmul(left, columns.T) * left_scale[0] * right_scale[0]
    blocks = jnp.arange(left.shape[1], dtype=np.int32) // SCALED_BLOCK
    return jnp.matmul(left * left_scale[blocks, :, 0].T, (columns * right_scale[blocks, 0].T).T)
