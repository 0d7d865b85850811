"""A device that computes nothing, and whose launches take as long as their FLOPs and bytes would.

The host's work is real. The device's rates are the CUDA backend's round figures.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from deferfuse.backends import hollow
from deferfuse.backends.pjrt import client
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.program import Program

# What a launch keeps its caller for on an H100, without the GIL: for each kernel, and each buffer.
_KERNEL_SECONDS, _BUFFER_SECONDS = 3e-6, 4e-6
# The share of ops that have a kernel of their own, and of bytes that fusion leaves.
_UNFUSED = 0.4


class Timeline:
    free_at = 0.0
    busy_seconds = 0.0


@dataclass(eq=False)
class _Buffer(hollow.HollowBuffer):
    ready_at: float = 0.0

    def is_ready(self) -> bool:
        return time.perf_counter() >= self.ready_at

    def block_until_ready(self) -> "_Buffer":
        if (left := self.ready_at - time.perf_counter()) > 0:
            time.sleep(left)
        return self

    def read(self) -> np.ndarray:
        self.block_until_ready()
        return super().read()


class _Executable(hollow.HollowExecutable):
    def __init__(self, program: Program, results: Sequence[ArrayType]) -> None:
        super().__init__(program, results)
        plans, seconds_for = [node.plan for node in program.nodes], client.CUDA.seconds_for
        products = seconds_for([each for each in plans if each.multiplies])
        self._seconds = products + (seconds_for(plans) - products) * _UNFUSED
        buffers = len(program.inputs) + len(results)
        self._cost = len(plans) * _UNFUSED * _KERNEL_SECONDS + buffers * _BUFFER_SECONDS

    def launch(self, arguments: Sequence[Any], ids: Any, table: dict[int, Any]) -> None:
        start = max(time.perf_counter(), Timeline.free_at)
        time.sleep(self._cost)
        Timeline.free_at = end = max(start + self._seconds, time.perf_counter())
        Timeline.busy_seconds += self._seconds
        results = [_Buffer(kind.shape, kind.dtype, each, None, end) for kind, each in self._results]
        table.update(zip(ids, results, strict=False))


class _WithoutRandomWeights(TorchFunctionMode):
    """No weight is read, so none need be drawn, or take memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__.endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def without_random_weights(make: Callable[[], Any]) -> Any:
    with _WithoutRandomWeights():
        return make()


def kernel_seconds(run: Callable[[], object]) -> float:
    torch.tpu.synchronize()
    before = Timeline.busy_seconds
    run()
    torch.tpu.synchronize()
    return Timeline.busy_seconds - before


def start() -> None:
    """For the rest of this process, which must not have used the device."""
    hollow.on_read = lambda dtype: None
    hollow.HollowExecutable = _Executable
    client.plan_for("h100")
    torch.tpu.synchronize()
