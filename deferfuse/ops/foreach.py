"""The foreach ops that do not follow from an op of the same name."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from deferfuse.ops import dtypes
from deferfuse.ops.registry import aten, lowering, rewrite


@lowering(aten._foreach_norm.Scalar, static={"ord"})
def norm(array: Array, order: float, dtype: np.dtype | None) -> Array:
    sizes = jnp.abs(dtypes.widen(array if dtype is None else dtypes.cast(array, dtype)))
    if math.isinf(order):
        return jnp.max(sizes) if order > 0 else jnp.min(sizes)
    if order == 0:
        return jnp.sum(sizes != 0, dtype=sizes.dtype)
    return jnp.sqrt(jnp.sum(sizes * sizes)) if order == 2 else jnp.sum(sizes**order) ** (1 / order)


def _with_listed_numbers(op: Any, *arguments: Any) -> Any:
    *lists, numbers = arguments
    if numbers.dim() != 1:
        raise RuntimeError(
            f"Expected packed scalar Tensor to be of dimension 1. Got {numbers.dim()} instead."
        )
    return op(*lists, torch.Tensor.tolist(numbers))


for _packet in (
    aten._foreach_addcdiv,
    aten._foreach_addcdiv_,
    aten._foreach_addcmul,
    aten._foreach_addcmul_,
):
    rewrite(_packet.Tensor)(partial(_with_listed_numbers, _packet.ScalarList))
