"""What the host knows of a tensor's elements, and the rules that an `OpSpec` builds from that.

A rule takes the call's arguments by their names in the schema. Tensors and run-time numbers arrive
as `Operand`s, and `result` is the type of the first result. The rule for a range is asked only if
its op computes in integers. A check also gets `integers_in(plan, ranges)`, which goes over one of
the user's functions: the range of all its integers, or None if a check of its own may fail.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np

from deferfuse.graph.arrays import Sizes

Arguments = Mapping[str, Any]
Span = tuple[float, float]  # the least and the greatest element
# A check's outcome, or None if only the device can tell.
Verdict = bool | None

# Three spans hold labels apart from an `ignore_index` below or above them.
_MOST_SPANS = 3
_FEW = 64  # elements, which Python goes over in less time than NumPy takes to start
_CHUNK = 2**16  # elements, so that a large array is read from memory once for each pass


class Range(NamedTuple):
    """Every element lies in one of the spans, which are in order."""

    spans: tuple[Span, ...]
    is_tight: bool = False  # each end of each span is an element
    rises: bool = False  # no element is less than the one before it in memory
    parts: tuple[Any, ...] = ()  # the ranges of the storage's equal parts, if they differ

    @property
    def low(self) -> float:
        return self.spans[0][0]

    @property
    def high(self) -> float:
        return self.spans[-1][1]

    @classmethod
    def of(cls, array: np.ndarray) -> "Range":
        if array.size == 0:
            return between(0, 0)
        low, high = array.min().item(), array.max().item()
        if math.isnan(low):
            return any_of(array.dtype)
        if array.dtype.kind == "f" or array.itemsize == 1 or high - low < 2:
            return cls(((low, high),), is_tight=True)
        above_low, below_high = high, low
        for chunk in np.array_split(array.reshape(-1), 1 + array.size // _CHUNK):
            above_low = min(above_low, np.where(chunk == low, high, chunk).min().item())
            below_high = max(below_high, np.where(chunk == high, low, chunk).max().item())
        inner = [(above_low, below_high)] if above_low <= below_high else []
        return cls(((low, low), *inner, (high, high)), is_tight=True)

    def stored_as(self, dtype: np.dtype) -> "Range":
        """The range after a conversion, which may wrap around or round."""
        whole = any_of(dtype)
        if dtype.kind in "biu":
            is_exact = all(type(end) is not float for span in self.spans for end in span)
            return self if is_exact and whole.low <= self.low <= self.high <= whole.high else whole
        # Rounding keeps the order of numbers, and every float type holds 0 and 1.
        exact = 2**24 if dtype.kind == "f" and dtype.itemsize >= 4 else 1
        ends = (end for span in self.spans for end in span)
        return self if all(abs(end) <= exact and end == int(end) for end in ends) else whole


def between(low: float, high: float) -> Range:
    return Range(((low, high),))


@cache
def any_of(dtype: np.dtype) -> Range:
    """Of floats it includes NaN."""
    if dtype.kind in "iu":
        return between(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return between(0, 1) if dtype.kind == "b" else between(-math.inf, math.inf)


def union(ranges: Iterable[Range]) -> Range:
    spans: list[Span] = []
    for low, high in sorted(span for each in ranges for span in each.spans):
        if spans and low <= spans[-1][1] + 1:
            spans[-1] = spans[-1][0], max(high, spans[-1][1])
        else:
            spans.append((low, high))
    # The outermost spans stay apart, since those are where an `ignore_index` lies.
    if len(spans) > _MOST_SPANS:
        spans[1:-1] = [(spans[1][0], spans[-2][1])]
    return Range(tuple(spans) or ((0, 0),))


class Operand:
    """A tensor or a number of a call. `look(at)` gives its elements, or else their range."""

    _known: np.ndarray | Range | None = None
    _range: Range | None = None
    bad_element: float = 0  # once `lies_in` has failed by the range alone

    def __init__(
        self, shape: Sizes, dtype: np.dtype, look: Callable[[Any], np.ndarray | Range], at: Any
    ) -> None:
        self.shape, self.dtype, self._look, self._at = shape, dtype, look, at

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def data(self) -> np.ndarray | None:
        if self._known is None:
            self._known = self._look(self._at)
        return self._known if isinstance(self._known, np.ndarray) else None

    @property
    def range(self) -> Range:
        if self._range is None:
            data = self.data
            self._range = cast(Range, self._known) if data is None else Range.of(data)
        return self._range

    def lies_in(self, low: float, high: float, ignored: int | None = None) -> Verdict:
        """Whether each element is `ignored`, or between `low` and `high`, inclusive."""
        if self.size == 0:
            return True
        if (data := self.data) is not None and data.size <= _FEW and data.dtype.kind != "f":
            elements = set(data.ravel().tolist()) - {ignored}
            return not elements or (low <= min(elements) and max(elements) <= high)
        if data is not None:
            inside = (low <= data) & (data <= high)
            return bool(
                np.count_nonzero(inside if ignored is None else inside | (data == ignored))
                == data.size
            )
        spans = [span for span in self.range.spans if span != (ignored, ignored)]
        outside = [end for span in spans for end in span if not low <= end <= high]
        if not outside:
            return True
        self.bad_element = next((end for end in outside if end != ignored), 0)
        return False if self.range.is_tight and self.bad_element else None

    def satisfies(self, test: Callable[[np.ndarray], Any]) -> Verdict:
        return None if self.data is None else bool(np.all(test(self.data)))


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return False if False in found else None if None in found else True


def length_along(call: Arguments, name: str = "self") -> int:
    """The size of the axis `dim`, or with no `dim` the count of all elements."""
    tensor, dim = call[name], call.get("dim")
    return int(tensor.size if dim is None or not tensor.ndim else tensor.shape[dim])


# Rules for `OpSpec.checks`


def indexes_along_dim(call: Arguments) -> Verdict:
    verdict: Verdict = call["index"].lies_in(0, length_along(call) - 1)
    return verdict


def indexes_from_either_end(call: Arguments) -> Verdict:
    verdict: Verdict = call["index"].lies_in(-length_along(call), length_along(call) - 1)
    return verdict


# Rules for `OpSpec.range`


def copies(*names: str, otherwise: int | None = None) -> Callable[[Arguments], Range | None]:
    """Each element is one of these arguments', or is `otherwise`."""

    def rule(call: Arguments) -> Range | None:
        given = [call[name] for name in names if call.get(name) is not None]
        operands = [each for one in given for each in (one if isinstance(one, list) else [one])]
        ranges = [each.range for each in operands if each.size]
        ranges += [] if otherwise is None else [between(otherwise, otherwise)]
        return union(ranges) if ranges else None  # the median of nothing is some other number

    return rule


def positions(call: Arguments) -> Range:
    """Each element is an index along `dim`."""
    return between(0, max(length_along(call) - 1, 0))


def values_and_positions(call: Arguments) -> tuple[Range | None, Range]:
    return copies("self")(call), positions(call)


def at_corners(function: Callable[..., float], *names: str) -> Callable[[Arguments], Range]:
    """For an op on integers that is monotonic in each of these arguments."""

    def rule(call: Arguments) -> Range:
        ranges = [range_of(call[name]) for name in names]
        corners = (
            [function(*corner) for corner in product(*spans)]
            for spans in product(*(each.spans for each in ranges))
        )
        return union(between(min(each), max(each)) for each in corners)

    return rule


def range_of(argument: Operand | float) -> Range:
    """An argument such as `alpha` is static at some values, and an operand at the others."""
    return argument.range if isinstance(argument, Operand) else between(argument, argument)
