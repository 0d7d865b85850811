"""What is known of one value, within a limit on the host's memory."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deferfuse.graph.arrays import ArrayType, View, extent
from deferfuse.ops.ranges import Range, any_of, between, union

# A larger value keeps only its range. So do the oldest, once all together take too many bytes.
MOST_ELEMENTS, MOST_BYTES = 2**21, 2**26
# A smaller array takes less memory than the tensor that keeps it alive.
_LEAST_COUNTED_BYTES = 2**10
# Of a storage that nothing has written. The device reads zeros there.
ZEROS = between(0, 0)


class Access(NamedTuple):
    """A view, with what is slow to work out for each call."""

    view: View
    size: int  # of its storage, in the view's elements
    covers: bool
    byte_strides: list[int]

    @classmethod
    def of(cls, base: ArrayType, view: View) -> "Access":
        width, covers = view.dtype.itemsize, view.offset_slot is None and view.covers(base)
        return cls(view, base.nbytes // width, covers, [each * width for each in view.strides])

    def offset(self, offsets: Sequence[int]) -> int:
        return self.view.offset if (slot := self.view.offset_slot) is None else offsets[slot]

    def elements(self, storage: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
        view = self.view
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        start = self.offset(offsets) * storage.itemsize
        return np.ndarray(view.shape, view.dtype, storage, start, self.byte_strides)


class Cases(NamedTuple):
    """Of a value that was computed, element by element, from a `switch` of zeros and ones."""

    switch: Any  # its Facts
    where_low: Range
    where_high: Range

    def are_telling(self) -> bool:
        """A value of zeros and ones that the switch does not decide is a better switch itself."""
        low, high = self.where_low, self.where_high
        is_decided = low.low == low.high and high.low == high.high
        return low != high and (
            is_decided or min(low.low, high.low) < 0 or max(low.high, high.high) > 1
        )


class Facts:
    """A value's elements, in the order of its storage, or else their range."""

    cases: Cases | None = None
    uses_cases = False  # its range was narrowed by some value's cases

    def __init__(self, known: np.ndarray | Range, dtype: np.dtype, is_exact: bool = True) -> None:
        self.known, self.dtype = known, dtype
        # Whether the device has these very elements. It may round floats otherwise.
        self.is_exact = is_exact

    @classmethod
    def of_upload(cls, array: np.ndarray) -> "Facts | None":
        if array.dtype.kind not in "biu":
            return None
        if array.size > MOST_ELEMENTS:
            return cls(Range.of(array), array.dtype)
        return cls(array.copy(), array.dtype).counted()

    @classmethod
    def of_unwritten(cls, kind: ArrayType) -> "Facts":
        is_small = kind.size <= MOST_ELEMENTS
        return cls(np.zeros(kind.size, kind.dtype) if is_small else ZEROS, kind.dtype)

    def counted(self) -> "Facts":
        """Have its elements count against the limit."""
        if isinstance(self.known, np.ndarray) and self.known.nbytes >= _LEAST_COUNTED_BYTES:
            kept.add(self, self.known.nbytes)
        return self

    def like(self, switch: "Facts | None") -> "Facts":
        """The same facts of another value, whose cases are those of `switch`."""
        facts = Facts(self.known, self.dtype, self.is_exact)
        facts.uses_cases = self.uses_cases
        facts.cases = self.cases and Cases(switch, *self.cases[1:])
        return facts

    @property
    def range(self) -> Range:
        known = self.known
        return known if isinstance(known, Range) else Range.of(known)

    def through(self, access: Access, offsets: Sequence[int]) -> np.ndarray | Range:
        """What is known of a view's elements."""
        known, view = self.known, access.view
        if view.dtype != self.dtype or view.negative:
            return any_of(view.dtype)
        if isinstance(known, np.ndarray):
            return access.elements(known, offsets)
        if known.parts:
            first, length = access.offset(offsets), access.size // len(known.parts)
            last = first + extent(view.shape, view.strides) - 1
            return union(known.parts[first // length : last // length + 1])
        rises = known.rises and len(view.shape) == 1
        return Range(known.spans, known.is_tight and access.covers, rises)


class _Kept:
    """The arrays that facts hold, oldest first."""

    def __init__(self) -> None:
        self.bytes = 0
        self._sizes: OrderedDict[weakref.ref[Facts], int] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, facts: Facts, size: int) -> None:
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
