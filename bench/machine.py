"""The conditions that every contender is timed under."""

import importlib.metadata
import os
import re
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from examples.train_gpt import BUSY_CORES, busy_seconds

# Left to itself, malloc hands pages back or not by chance, and a step can take five times as long.
MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}

_SETTLING_SECONDS, _WATCHED_SECONDS = 0.03, 0.05


def describe(platform: str) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{names[0] if names else os.uname().machine} CPU, {len(os.sched_getaffinity(0))} cores"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax"))
    return f"{torch.cuda.get_device_name() if platform == 'cuda' else host}; {versions}"


def cores_in_use() -> float:
    """Call it while every contender is idle. Thread pools spin for a while after a task."""
    time.sleep(_SETTLING_SECONDS)
    before, start = busy_seconds(), time.perf_counter()
    time.sleep(_WATCHED_SECONDS)
    return (busy_seconds() - before) / (time.perf_counter() - start)


def warn_if_busy(readings: Sequence[float], subject: str) -> None:
    if (cores := statistics.fmean(readings)) > BUSY_CORES:
        print(
            f"Warning: other work kept {cores:.1f} cores busy while {subject} was timed. "
            "That slows native eager most, and flatters deferfuse.",
            file=sys.stderr,
        )
