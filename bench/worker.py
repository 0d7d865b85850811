"""Runs one contender on one workload. It answers each line on its input with a line of JSON."""

import ctypes
import gc
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.contenders import CONTENDERS, Runner
from bench.workloads import WORKLOADS

WARM_UP_STEPS = 4
_SAMPLE = 256


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def trim() -> int:
    """Give back what the allocator only keeps, and start a new peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


class Worker:
    def __init__(self, runner: Runner, reads_result: bool) -> None:
        self.runner = runner
        self.finish = runner.read if reads_result else runner.wait
        torch.manual_seed(0)
        self.idle_bytes = trim()
        self.step = runner.make_step()
        self.idle_bytes = min(self.idle_bytes, trim())

    def _timed_step(self) -> tuple[float, float]:
        """Seconds until the program returns, and until its result is there."""
        start = time.perf_counter()
        result = self.step()
        returned = time.perf_counter()
        self.finish(result)
        return returned - start, time.perf_counter() - start

    def first(self) -> dict[str, Any]:
        return {"seconds": self._timed_step()[1]}

    def warm_up(self) -> dict[str, Any]:
        for _ in range(WARM_UP_STEPS - 2):
            self._timed_step()
        values = self.runner.read(self.step()).ravel()
        return {"sample": values[:: max(1, values.size // _SAMPLE)].astype(np.float64).tolist()}

    def round(self, seconds: float) -> dict[str, Any]:
        # The other contenders have had the caches and the cores in the meantime.
        self._timed_step()
        counts = self.runner.counts
        before, end, steps = counts and counts(), time.perf_counter() + seconds, []
        while not steps or time.perf_counter() < end:
            steps.append(self._timed_step())
        if not counts or not before:
            return {"steps": steps}
        launches, compile_seconds = counts()
        return {
            "steps": steps,
            "launches": (launches - before[0]) / len(steps),
            "compile_seconds": compile_seconds,
        }

    def memory(self) -> dict[str, Any]:
        """On the CPU: what the process has grown by, so compiled code counts too."""
        trim()
        self._timed_step()
        peak = self.runner.peak_device_bytes
        return {"bytes": peak() if peak else resident_bytes("VmHWM") - self.idle_bytes}


def main() -> None:
    workload, contender, platform = sys.argv[1:]
    # Whatever the contenders print must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Every optimizer imports this at its first step, which would count against whoever has one.
    import torch._dynamo  # noqa: F401

    worker = Worker(
        CONTENDERS[contender].set_up(workload, platform), WORKLOADS[workload].reads_result
    )
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, command)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
