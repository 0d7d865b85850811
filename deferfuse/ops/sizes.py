"""Axes and sizes, as lowerings need them."""

import math
from collections.abc import Iterable

from jax import Array, export
from jax.errors import InconclusiveDimensionOperation

is_symbolic = export.is_symbolic_dim


def axis_of(array: Array, dim: int) -> int:
    """A `dim` argument as an axis. A 0-dim tensor accepts 0 and -1, and both give 0."""
    return dim % max(array.ndim, 1)


def element_count(array: Array, axes: Iterable[int]) -> int:
    """The elements along `axes`: the one way to a size that takes part in arithmetic."""
    return math.prod(array.shape[axis] for axis in axes)


def is_at_most(size: int, limit: int) -> bool:
    """For choosing between forms that are both right. A size that varies may be either."""
    try:
        return size <= limit
    except InconclusiveDimensionOperation:
        return False
