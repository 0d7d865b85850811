"""Narrow floats, and the dtype that they are computed in."""

import jax.numpy as jnp
import numpy as np

NARROW = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
SCALED_BLOCK = 128  # the elements of a float8 product's sum that may share a scale


def computation_dtype(dtype: np.dtype) -> np.dtype:
    """The CPU computes narrow floats in float32, and rounds each op's result once."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype
