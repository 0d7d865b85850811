"""Copies and fills."""

from jax import Array
from torch import Tensor

from deferfuse.graph.arrays import ArrayType, dense_order, extent
from deferfuse.ops.registry import Memory, Shapes, aten, lowering, rewrite


@lowering(
    aten.clone,
    aten._to_copy,
    aten.lift_fresh_copy,
    fuses=True,
    shapes=Shapes.COPIED,
    only_copies=True,
)
def clone(source: Array) -> Array:
    return source


@rewrite(aten._lazy_clone.default)
def lazy_clone(source: Tensor) -> Tensor:
    """A clone that keeps any strides. PyTorch's own shares memory until a write."""
    shape, strides = source.shape, source.stride()
    if dense_order(shape, strides) is not None or source.numel() == 0:
        return source.clone()
    return source.as_strided([extent(shape, strides)], [1]).clone().as_strided(shape, strides)


@lowering(
    aten.copy.default,
    aten.fill,
    aten.full_like,
    shape_only={"self"},
    fuses=True,
    shapes=Shapes.COPIED,
    only_copies=True,
)
def overwrite(target: ArrayType, source: Array) -> Array:
    return source


@lowering(aten.zero, shape_only={"self"}, fuses=True, shapes=Shapes.COPIED, only_copies=True)
def zero(target: ArrayType) -> bool:
    return False


@lowering(aten._efficientzerotensor.default, memory=Memory.UNTOUCHED, fuses=True, only_copies=True)
def zero_gradient(sizes: list[int]) -> bool:
    return False


@lowering(aten.full.default, fuses=True, shapes=Shapes.COPIED, only_copies=True)
def full(sizes: list[int], value: Array) -> Array:
    return value


@lowering(aten.new_full, shape_only={"self"}, fuses=True, shapes=Shapes.COPIED, only_copies=True)
def new_full(prototype: ArrayType, sizes: list[int], value: Array) -> Array:
    return value


@lowering(aten.scalar_tensor, fuses=True, shapes=Shapes.COPIED, only_copies=True)
def scalar_tensor(value: Array) -> Array:
    return value
