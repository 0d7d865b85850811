"""Buffers and executables that have only shapes, for `deferfuse check --shapes-only`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import Program

# Integers that are uploaded, such as sizes that ranks compare, are kept if they are this small.
_MOST_KEPT_BYTES = 2**20
# A program mostly asks these when it looks for trouble, and any other question to confirm.
_ANSWERED_NO = {
    *("any", "ne", "gt", "isnan", "isinf", "isposinf", "isneginf"),
    *("logical_not", "bitwise_not", "logical_or", "bitwise_or"),
}

# It is set for the rest of a process, and is told the dtype of each stand-in that is read.
on_read: Callable[[np.dtype], None] | None = None


def is_on() -> bool:
    return on_read is not None


def keeps(kind: ArrayType) -> bool:
    return kind.dtype.kind in "biu" and kind.nbytes <= _MOST_KEPT_BYTES


@dataclass(eq=False)
class HollowBuffer:
    shape: tuple[int, ...]
    dtype: np.dtype
    stand_in: int = 1
    data: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "HollowBuffer":
        """Any other array is not even read, since it may be a file's pages."""
        is_kept = keeps(ArrayType(array.shape, array.dtype))
        return cls(array.shape, array.dtype, data=array.copy() if is_kept else None)

    def read(self) -> np.ndarray:
        if self.data is not None:
            return self.data.copy()
        assert on_read is not None
        on_read(self.dtype)
        # Zeros take no memory until they are written.
        is_small = self.on_device_size_in_bytes() <= _MOST_KEPT_BYTES
        array = np.zeros(self.shape, self.dtype)
        return np.full_like(array, self.stand_in) if is_small else array

    def on_device_size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_ready(self) -> bool:
        return True

    def is_deleted(self) -> bool:
        return False

    def block_until_ready(self) -> "HollowBuffer":
        return self

    def copy_to_host_async(self) -> None:
        """There is nothing to send."""


def _stand_in(plan: Plan, dtype: np.dtype) -> int:
    """One, which can be divided by and indexed with, unless another is likelier to go on."""
    operands = [plan.storages[storage] for storage in plan.reads]
    if plan.name == "count_nonzero" and operands:
        return operands[0].size  # what a mask selects is then as large as it can be
    if dtype.kind != "b":
        return int("non_finite_check" not in plan.name)  # or a GradScaler would skip every step
    # As in `if loss < goal: break`, where integers are compared with a limit that they keep to.
    is_goal = plan.name in ("lt", "le") and any(each.dtype.kind not in "biu" for each in operands)
    return int(plan.name not in _ANSWERED_NO and not is_goal)


class HollowExecutable:
    """Stands in for `compiler.Executable`."""

    has_run = True
    needs = working_bytes = 0

    def __init__(self, program: Program, results: Sequence[ArrayType]) -> None:
        plans = {value: node.plan for node in program.nodes for value in node.values}
        answers = [_stand_in(plans[value], kind.dtype) for value, kind in program.outputs.items()]
        answers += [0] * (len(results) - len(answers))  # the flags
        self._results = list(zip(results, answers, strict=True))

    def launch(self, arguments: Sequence[Any], ids: Any, table: dict[int, Any]) -> None:
        results = [HollowBuffer(kind.shape, kind.dtype, answer) for kind, answer in self._results]
        table.update(zip(ids, results))  # noqa: B905
