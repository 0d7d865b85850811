"""What a workload is, and what it is told of its contender."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Step = Callable[[], torch.Tensor]

# Training goes round this many batches, so the step after them shows what was learnt.
BATCHES = 4
# Of a step, by the time that the program's own thread spends in each.
PHASES = "upload", "forward", "backward", "update", "read"


laps: dict[str, float] = {}


@dataclass
class Setting:
    """What differs between contenders."""

    device: str
    wrap: Callable[[Any], Any] = lambda function: function
    fused_optimizer: bool | None = None
    # Only PyTorch/XLA needs the end of a step marked.
    mark_step: Callable[[], None] = lambda: None

    @staticmethod
    def lap(phase: str) -> None:
        """Note that a phase has just ended. What follows the last one is the read."""
        laps[phase] = time.perf_counter()


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[[Setting], Step]
    # A result that stays on the device is only waited for, as a next op would be.
    reads_result: bool = True
    trains: bool = False
    # Its state moves, too little for `tolerance` to notice. So the change is checked by itself.
    evolves: bool = False
    needs_gpu: bool = False
    tolerance: float = 1e-3
    # Steps before the timed ones.
    warm_up: int = BATCHES + 1
