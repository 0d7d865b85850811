"""Runs one contender on one workload. It answers each line on its input with a line of JSON."""

import ctypes
import gc
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.contenders import CONTENDERS, Runner
from bench.setting import PHASES, Workload, laps
from bench.workloads import WORKLOADS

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
    def __init__(self, runner: Runner, workload: Workload) -> None:
        self.runner, self.workload = runner, workload
        self.finish = runner.read if workload.reads_result else runner.wait
        torch.manual_seed(0)
        self.idle_bytes = trim()
        self.step = runner.make_step()
        self.idle_bytes = min(self.idle_bytes, trim())
        self.samples: list[list[float]] = []
        self.phases: list[dict[str, float]] = []

    def _timed_step(self, is_checked: bool = False) -> tuple[float, float]:
        """Seconds until the program returns, and until its result is there."""
        laps.clear()
        start = time.perf_counter()
        result = self.step()
        returned = time.perf_counter()
        self.finish(result)
        times = returned - start, time.perf_counter() - start
        ends = {**laps, "read": start + times[1]}
        self.phases.append(dict(zip(ends, np.diff([start, *ends.values()]).tolist(), strict=True)))
        if is_checked:
            values = self.runner.read(result).ravel()
            # An even step could keep to the first column.
            self.samples.append(values[:: values.size // _SAMPLE | 1].tolist())
        return times

    def first(self) -> dict[str, Any]:
        return {"seconds": self._timed_step(is_checked=True)[1]}

    def warm_up(self) -> dict[str, Any]:
        while len(self.samples) < self.workload.warm_up:
            self._timed_step(is_checked=True)
        return {"samples": self.samples}

    def round(self, seconds: float) -> dict[str, Any]:
        # The other contenders have had the caches and the cores in the meantime.
        self._timed_step()
        counts = self.runner.counts
        self.phases.clear()
        before, end, steps = counts and counts(), time.perf_counter() + seconds, []
        while not steps or time.perf_counter() < end:
            steps.append(self._timed_step())
        phases = {at: statistics.median(each.get(at, 0) for each in self.phases) for at in PHASES}
        if not counts or not before:
            return {"steps": steps, "phases": phases}
        launches, compile_seconds = counts()
        return {
            "steps": steps,
            "phases": phases,
            "launches": (launches - before[0]) / len(steps),
            "compile_seconds": compile_seconds,
        }

    def kernels(self) -> dict[str, Any]:
        measure = self.runner.kernel_seconds
        return {"seconds": measure and measure(self._timed_step)}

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

    worker = Worker(CONTENDERS[contender].set_up(workload, platform), WORKLOADS[workload])
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, command)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
