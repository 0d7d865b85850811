"""Calls from a compiled program into ATen's CPU kernels, which record/csrc/cpu/kernels.h answers.

XLA's own products, convolutions and sorts take from 1.5 to 15 times as long, and longer to compile.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from deferfuse.compat.jax_internals import mlir

_TARGET = "deferfuse_aten"


@dataclass(frozen=True)
class Layout:
    """How a buffer is one of the kernel's tensors."""

    order: Sequence[int]  # the tensor's axes, from the outermost in memory
    divided: Sequence[int | None]  # the axis that each axis of the grid divides


def register(handler: Any) -> None:
    jax.ffi.register_ffi_target(_TARGET, handler, platform="cpu")


def parts_for(work: int, grain: int) -> int:
    """`grain` is the work that repays waking a thread."""
    return max(1, min(work // grain, len(os.sched_getaffinity(0))))


@dataclass(frozen=True)
class Call:
    """The threads share out the parts of a grid. `layouts` has the operands', then the results'."""

    kernel: str
    settings: Sequence[int]
    grid: Sequence[int]
    layouts: Sequence[Layout]

    def _attributes(self) -> dict[str, Any]:
        axes = [axis for each in self.layouts for axis in (*each.order, *each.divided)]
        numbers = {
            "settings": self.settings,
            "grid": self.grid,
            "layouts": [-1 if axis is None else axis for axis in axes],
        }
        arrays = {name: np.array(each, np.int64) for name, each in numbers.items()}
        return {"kernel": self.kernel, **arrays}

    def trace(
        self, operands: Sequence[Array], *results: jax.ShapeDtypeStruct, in_place: bool = False
    ) -> Sequence[Array]:
        """`in_place` gives the first result the first operand's memory."""
        call = jax.ffi.ffi_call(_TARGET, results, input_output_aliases={0: 0} if in_place else {})
        return call(*operands, **self._attributes())

    def emit(self, operands: Sequence[Any], result_type: Any) -> Any:
        """The same, at the insertion point of a module that is being edited."""

        def row_major(kind: Any) -> list[int]:
            return list(reversed(range(kind.rank)))

        return mlir.custom_call(
            _TARGET,
            result_types=[result_type],
            operands=operands,
            backend_config={
                name: mlir.ir_attribute(each) for name, each in self._attributes().items()
            },
            api_version=4,
            operand_layouts=[row_major(each.type) for each in operands],
            result_layouts=[row_major(result_type)],
        ).result
