"""Paged attention by record/csrc/cpu/attention.h."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deferfuse.backends.cpu.library import Call, Layout, parts_for


def suits_library(query: Any, cache: Any, *_: Any, **__: Any) -> bool:
    return cache.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)


def attend(
    query: Array, *others: Array, scale: float, window: int | None, soft_cap: float | None, **_: Any
) -> Array:
    parts = parts_for(query.size, 1)
    reals = np.array([scale, soft_cap or 0], np.float32).view(np.int32).tolist()
    operands = query.astype(np.float32), *others, jnp.arange(parts, dtype=np.int32)
    layouts = [Layout(range(each.ndim), [None]) for each in (*operands, query)]
    layouts[-2] = Layout([0], [0])
    call = Call("paged_attention", [parts, window or 2**30, *reals], [parts], layouts)
    return call.trace(operands, jax.ShapeDtypeStruct(query.shape, np.float32))[0].astype(
        query.dtype
    )
