"""What is known of one value, within a limit on the host's memory."""

import threading
import weakref
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from deferfuse.graph.arrays import ArrayType, View, extent
from deferfuse.ops.ranges import Range, any_of, between, union

# A larger value keeps only its range. So do the oldest, once all together take too many bytes.
MOST_ELEMENTS, MOST_BYTES = 2**21, 2**26
# A smaller array takes less memory than the tensor that keeps it alive.
_LEAST_COUNTED_BYTES = 256


class Cases(NamedTuple):
    """Of a value that was computed, element by element, from a `switch` of zeros and ones."""

    switch: "Facts"
    where_low: Range
    where_high: Range


class Facts:
    """A value's elements, in the order of its storage, or else their range."""

    __slots__ = ("__weakref__", "cases", "dtype", "is_exact", "known")

    def __init__(self, known: np.ndarray | Range, dtype: np.dtype, is_exact: bool = True) -> None:
        self.known, self.dtype = known, dtype
        # Whether the device has these very elements. It may round floats otherwise.
        self.is_exact = is_exact
        self.cases: Cases | None = None
        # An array that owns no memory is a view of a block's storage.
        if isinstance(known, np.ndarray) and known.base is None:
            kept.add(self, known.nbytes)

    @classmethod
    def of_upload(cls, array: np.ndarray) -> "Facts | None":
        if array.dtype.kind not in "biu":
            return None
        return cls(array.copy() if array.size <= MOST_ELEMENTS else Range.of(array), array.dtype)

    def through(self, base: ArrayType, view: View, offset: int) -> np.ndarray | Range:
        """What is known of a view's elements."""
        known = self.known
        if view.dtype != self.dtype or view.negative:
            return any_of(view.dtype)
        if isinstance(known, np.ndarray):
            return elements_of(known, view, offset)
        if known.parts:
            length, last = (
                base.size // len(known.parts),
                offset + extent(view.shape, view.strides) - 1,
            )
            return union(known.parts[offset // length : last // length + 1])
        rises = known.rises and len(view.shape) == 1
        return Range(known.spans, known.is_tight and view.covers(base), rises)


# Of a storage that nothing has written. The device reads zeros there.
ZEROS = between(0, 0)


def elements_of(storage: np.ndarray, view: View, offset: int) -> np.ndarray:
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    width = storage.itemsize
    strides = [stride * width for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, storage, offset * width, strides)


class _Kept:
    """The arrays that facts hold, oldest first."""

    def __init__(self) -> None:
        self.bytes = 0
        self._sizes: OrderedDict[weakref.ref[Facts], int] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, facts: Facts, size: int) -> None:
        if size < _LEAST_COUNTED_BYTES:
            return
        with self._lock:
            self._sizes[weakref.ref(facts, self._remove)] = size
            self.bytes += size
            while self.bytes > MOST_BYTES:
                self._remove(reference := next(iter(self._sizes)))
                if (oldest := reference()) is not None and isinstance(oldest.known, np.ndarray):
                    oldest.known = Range.of(oldest.known)

    def _remove(self, reference: "weakref.ref[Facts]") -> None:
        with self._lock:
            self.bytes -= self._sizes.pop(reference, 0)


kept = _Kept()
