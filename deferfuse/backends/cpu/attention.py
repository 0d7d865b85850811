"""Paged attention by record/csrc/cpu/attention.h."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deferfuse.backends.cpu.library import Call, Layout, parts_for
from deferfuse.numerics.attention.pages import Paged


def suits_library(call: Paged) -> bool:
    stored = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
    return call.cache.dtype in stored and call.cache.ndim == 4


def attend(call: Paged) -> Array:
    query, parts = call.query, parts_for(call.query.size, 1)
    reals = np.array([call.scale, call.soft_cap or 0], np.float32).view(np.int32).tolist()
    layout = call.table, call.lengths, call.starts, jnp.arange(parts, dtype=np.int32)
    operands = query.astype(np.float32), call.cache, *layout
    layouts = [Layout(range(each.ndim), [None]) for each in (*operands, query)]
    layouts[-2] = Layout([0], [0])
    kernel = Call("paged_attention", [parts, call.reach, *reals], [parts], layouts)
    [output] = kernel.trace(operands, jax.ShapeDtypeStruct(query.shape, np.float32))
    return output.astype(query.dtype)


def is_widened_by_xla(cache: Array, *others: Array) -> bool:
    """Its own scatter would convert the whole cache to a wider dtype, and back."""
    return cache.dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)


def store(cache: Array, pages: Array, places: Array, pairs: Array) -> Array:
    operands = cache, pages.astype(np.int32), places.astype(np.int32), pairs
    layouts = [Layout(range(each.ndim), []) for each in (*operands, cache)]
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    return Call("store_in_pages", [], [], layouts).trace(operands, result, in_place=True)[0]
