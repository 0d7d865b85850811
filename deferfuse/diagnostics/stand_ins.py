"""Runs a script on shapes alone, and notes what it does with the stand-ins that it reads."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deferfuse.backends import hollow
from deferfuse.compat import patches
from deferfuse.errors import user_line

BRANCH, SIZE, VALUE = "branch", "size", "value"
# A loop that waits for a value to change would never end.
MOST_BRANCHES = 5000

uses: Counter[tuple[str, str]] = Counter()  # by line and kind
endless_lines: list[str] = []


def _note(kind: str) -> None:
    line = user_line()
    uses[line, kind] += 1
    if kind != VALUE and uses[line, kind] > MOST_BRANCHES:
        endless_lines.append(line)
        raise SystemExit(0)


def _note_read(dtype: np.dtype) -> None:
    """What Python does with a bool or an int cannot be followed, so the worst is assumed."""
    _note(BRANCH if dtype.kind == "b" else SIZE if dtype.kind in "iu" else VALUE)


class StandIn(float):
    """What `item()` gives, so that a loss that is only printed is told from one that decides."""

    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.real,)


def _followed(name: str, kind: str | None) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = getattr(float, name)(*operands)
        if isinstance(result, float):
            return StandIn(result)
        if kind is not None and result is not NotImplemented:
            _note(kind)
        return result

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _kind, _names in (
    (BRANCH, ("lt", "le", "gt", "ge", "eq", "ne", "bool")),
    (SIZE, ("int", "trunc", "floor", "ceil", "round")),
    (None, ("neg", "abs", *_ARITHMETIC, *map("r".__add__, _ARITHMETIC))),
):
    for _name in _names:
        setattr(StandIn, f"__{_name}__", _followed(f"__{_name}__", _kind))


def _item(original: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    before = uses.total()
    value = original(tensor)
    return StandIn(value) if isinstance(value, float) and uses.total() > before else value


def compute_nothing() -> None:
    """For the rest of this process, which must not have used the device."""
    hollow.on_read = _note_read
    patches.ITEM.wrap(_item)


def report() -> list[dict[str, Any]]:
    """A line's plain reads are left out if it did more."""
    deciding = {line for line, kind in uses if kind != VALUE}
    found = [
        {"line": line, "use": kind, "count": count}
        for (line, kind), count in uses.items()
        if kind != VALUE or line not in deciding
    ]
    return sorted(found, key=operator.itemgetter("use"))
