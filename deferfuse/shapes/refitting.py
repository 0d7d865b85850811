"""Gives values the padding that an executable expects, which may be none."""

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.graph.arrays import ArrayType, Sizes


def _corner(shape: Sizes) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def trimmed(array: np.ndarray, true: Sizes) -> np.ndarray:
    return np.ascontiguousarray(array[_corner(true)])


def refitted(buffer: Buffer, true: Sizes, wanted: ArrayType) -> Buffer:
    """Through the host, which needs no compile. In a steady loop only uploads need it."""
    # Set bits are NaN or -1, so that padding which reached a result would show.
    array = np.empty(wanted.shape, wanted.dtype)
    array.view(np.uint8)[...] = 1 if wanted.dtype == bool else 255
    array[_corner(true)] = buffers.download(buffer)[_corner(true)]
    return buffers.upload(array)
