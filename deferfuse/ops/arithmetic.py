"""Elementwise arithmetic."""

from jax import Array

from deferfuse.ops.registry import aten, elementwise

# The default, an int, costs no multiplication. A learning rate that passes 1.0 compiles nothing.
_DEFAULT_ALPHA = {"alpha": (1,)}


def _scaled(array: Array, alpha: Array | int) -> Array:
    return array if isinstance(alpha, int) else array * alpha


@elementwise(aten.add, special=_DEFAULT_ALPHA)
def add(left: Array, right: Array, *, alpha: Array | int) -> Array:
    return left + _scaled(right, alpha)


@elementwise(aten.mul)
def multiply(left: Array, right: Array) -> Array:
    return left * right
