"""Copies and fills."""

from jax import Array

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.registry import aten, lowering


@lowering(aten.clone, aten._to_copy, aten.lift_fresh_copy, fuses=True)
def clone(source: Array) -> Array:
    return source


@lowering(aten.copy.default, aten.fill, aten.full_like, shape_only={"self"}, fuses=True)
def overwrite(target: ArrayType, source: Array) -> Array:
    return source


@lowering(aten.zero, shape_only={"self"}, fuses=True)
def zero(target: ArrayType) -> bool:
    return False


@lowering(aten._efficientzerotensor.default, fuses=True)
def zero_gradient(sizes: list[int]) -> bool:
    return False


@lowering(aten.full.default, fuses=True)
def full(sizes: list[int], value: Array) -> Array:
    return value


@lowering(aten.new_full, shape_only={"self"}, fuses=True)
def new_full(prototype: ArrayType, sizes: list[int], value: Array) -> Array:
    return value


@lowering(aten.scalar_tensor, fuses=True)
def scalar_tensor(value: Array) -> Array:
    return value
