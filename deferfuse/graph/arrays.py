"""Array types, and the views through which tensors address them.

A storage's value is one array whose row-major order is the order of the storage's bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Sizes = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ArrayType:
    shape: Sizes
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The count of elements from a view's first to its last."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> Sizes:
    """Strides without gaps that lay the axes out in `order`, outermost first."""
    strides, stride = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(sizes[axis], 1)
    return tuple(strides)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _is_dense(sizes: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    reach = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != reach:
            return False
        reach *= sizes[axis]
    return True


def dense_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The axes, outermost first, if the view has neither gaps nor overlaps."""
    order = list(range(len(sizes)))
    if 0 in sizes or _is_dense(sizes, strides, order):
        return order
    order = memory_order(strides)
    return order if _is_dense(sizes, strides, order) else None


@dataclass(frozen=True, slots=True)
class View:
    """A tensor's window on one of a plan's storages."""

    storage: int
    dtype: np.dtype
    shape: Sizes
    strides: Sizes
    offset: int = 0
    # Offsets of a call's arguments travel in the region, so that `x[i]` is one plan for every i.
    offset_slot: int | None = None
    conjugate: bool = False
    negative: bool = False

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    def covers(self, base: ArrayType) -> bool:
        """Whether the view addresses each byte of `base` exactly once."""
        is_as_large = math.prod(self.shape) * self.dtype.itemsize == base.nbytes
        return is_as_large and dense_order(self.shape, self.strides) is not None

    def own_base(self) -> ArrayType:
        """The type of a storage made for this view alone."""
        order = dense_order(self.shape, self.strides)
        if order is None:
            return ArrayType((extent(self.shape, self.strides),), self.dtype)
        return ArrayType(tuple(self.shape[axis] for axis in order), self.dtype)

    def base_after_write(self, base: ArrayType) -> ArrayType:
        """A storage keeps its type, so that it can be donated, unless all of it changes dtype."""
        return self.own_base() if self.dtype != base.dtype and self.covers(base) else base
