"""Reads an array's bytes as another dtype."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.ops.dtypes import BOOL, BYTE, is_complex, real_of


def reinterpret(array: Array, dtype: np.dtype) -> Array:
    """Return a flat array of `dtype`. Bytes that do not fill a last element are left out."""
    if is_complex(array.dtype):
        array = jnp.stack([lax.real(array), lax.imag(array)], axis=-1)
    elif array.dtype == BOOL:
        array = array.astype(BYTE)
    flat = array.reshape(-1)
    if is_complex(dtype):
        parts = reinterpret(flat, real_of(dtype))
        pairs = parts[: parts.size // 2 * 2].reshape(-1, 2)
        return lax.complex(pairs[:, 0], pairs[:, 1])
    if dtype == BOOL:
        return reinterpret(flat, BYTE) != 0
    ratio = dtype.itemsize // flat.dtype.itemsize
    if ratio > 1:
        flat = flat[: flat.size // ratio * ratio].reshape(-1, ratio)
    return lax.bitcast_convert_type(flat, dtype).reshape(-1)


def restore(changed: Array, base: Array) -> Array:
    """Undo `reinterpret(base, ...)`, keeping the bytes that it left out."""
    if changed.nbytes < base.nbytes:
        changed = jnp.concatenate(
            [reinterpret(changed, BYTE), reinterpret(base, BYTE)[changed.nbytes :]]
        )
    return reinterpret(changed, base.dtype).reshape(base.shape)
