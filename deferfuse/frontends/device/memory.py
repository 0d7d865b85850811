"""What the shim calls for the memory functions of `torch.accelerator`. None of them cuts."""

import re
from pathlib import Path

from deferfuse.backends.pjrt import client
from deferfuse.frontends.device.transfers import shim
from deferfuse.runtime.launcher import launcher

_meter = launcher.meter


def _bring_up_to_date() -> None:
    launcher.collect(shim)
    _meter.recount(launcher.buffers)


def statistics() -> list[int]:
    """Now, at the peak, ever taken and ever freed: of values, then of the pool. Then the count."""
    with launcher.lock:
        _bring_up_to_date()
        freed = max(0, _meter.used_at_reset + _meter.allocated - _meter.used)
        values = [_meter.used, _meter.peak, _meter.allocated, freed]
        count = len(_meter.sizes)
    # On a GPU, XLA takes a pool from the driver and keeps it.
    pool = (client.device().memory_stats() or {}).get("pool_bytes")
    return [*values, *([pool, pool, pool, 0] if pool else values), count]


def reset_peak() -> None:
    with launcher.lock:
        _bring_up_to_date()
        _meter.peak = _meter.used


def reset_totals() -> None:
    with launcher.lock:
        _bring_up_to_date()
        _meter.allocated, _meter.used_at_reset = 0, _meter.used


def free_and_total() -> tuple[int, int]:
    launcher.collect(shim)
    total = client.total_memory()
    if figures := client.device().memory_stats():
        # A TPU sets memory aside for its programs' temporaries, apart from what is in use.
        return max(0, total - figures["bytes_in_use"] - figures.get("bytes_reserved", 0)), total
    (available,) = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    return min(int(available) * 1024, total), total
