"""The conditions that every contender is timed under."""

import os
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Left to itself, malloc hands pages back or not by chance, and a step can take five times as long.
MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}

_SETTLING_SECONDS, _WATCHED_SECONDS = 0.03, 0.05
_BUSY_CORES = 0.25


def _busy_seconds() -> float:
    own = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
    ticks = sum(int(row[at]) for row in rows if row[0] in own for at in (1, 2, 3, 6, 7, 8))
    return ticks / os.sysconf("SC_CLK_TCK")


def cores_in_use() -> float:
    """Call it while every contender is idle. Thread pools spin for a while after a task."""
    time.sleep(_SETTLING_SECONDS)
    before, start = _busy_seconds(), time.perf_counter()
    time.sleep(_WATCHED_SECONDS)
    return (_busy_seconds() - before) / (time.perf_counter() - start)


def warn_if_busy(readings: Sequence[float], subject: str) -> None:
    if (cores := statistics.fmean(readings)) > _BUSY_CORES:
        print(
            f"Warning: other work kept {cores:.1f} cores busy while {subject} was timed. "
            "That slows native eager most, and flatters deferfuse.",
            file=sys.stderr,
        )
