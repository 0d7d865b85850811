"""The barrier of `torch.tpu.ops`."""

import torch
from jax import Array, lax

from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Shapes, lowering

BARRIER = define(
    "optimization_barrier(Tensor[] tensors) -> Tensor[]",
    lambda tensors: list(map(torch.empty_like, tensors)),
)


@lowering(BARRIER, shapes=Shapes.META, pads=True)
def optimization_barrier(tensors: list[Array]) -> list[Array]:
    return list(lax.optimization_barrier(tensors))
