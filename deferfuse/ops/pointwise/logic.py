"""Logical and bitwise ops."""

import jax.numpy as jnp
from jax import Array

from deferfuse.ops import ranges
from deferfuse.ops.registry import Arguments, aten, elementwise


@elementwise(aten.logical_not, promotion="compare")
def logical_not(array: Array) -> Array:
    return array == 0


@elementwise(aten.logical_and, promotion="compare")
def logical_and(left: Array, right: Array) -> Array:
    return (left != 0) & (right != 0)


@elementwise(aten.logical_or, promotion="compare")
def logical_or(left: Array, right: Array) -> Array:
    return (left != 0) | (right != 0)


@elementwise(aten.logical_xor, promotion="compare")
def logical_xor(left: Array, right: Array) -> Array:
    return (left != 0) ^ (right != 0)


@elementwise(aten.bitwise_not)
def bitwise_not(array: Array) -> Array:
    return ~array


def _masked(call: Arguments) -> ranges.Range | None:
    masks = [each.high for each in (call["self"].range, call["other"].range) if each.low >= 0]
    return ranges.between(0, min(masks)) if masks else None


@elementwise(aten.bitwise_and, range=_masked)
def bitwise_and(left: Array, right: Array) -> Array:
    return left & right


@elementwise(aten.bitwise_or)
def bitwise_or(left: Array, right: Array) -> Array:
    return left | right


@elementwise(aten.bitwise_xor)
def bitwise_xor(left: Array, right: Array) -> Array:
    return left ^ right


@elementwise(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(array: Array, count: Array) -> Array:
    return jnp.left_shift(array, count)


@elementwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(array: Array, count: Array) -> Array:
    return jnp.right_shift(array, count)
