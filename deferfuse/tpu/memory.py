"""The memory functions of `torch.tpu`, as `torch.cuda` has them. `torch.accelerator` answers."""

from functools import reduce
from typing import Any

import torch

from deferfuse.tpu.devices import Device, check_device, is_initialized


def memory_stats(device: Device = None) -> dict[str, Any]:
    check_device(device)
    return torch.accelerator.memory_stats(0) if is_initialized() else {}


def memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device).get("allocated_bytes.all.current", 0))


def max_memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device).get("allocated_bytes.all.peak", 0))


def memory_reserved(device: Device = None) -> int:
    return int(memory_stats(device).get("reserved_bytes.all.current", 0))


def max_memory_reserved(device: Device = None) -> int:
    return int(memory_stats(device).get("reserved_bytes.all.peak", 0))


def reset_peak_memory_stats(device: Device = None) -> None:
    check_device(device)
    if is_initialized():
        torch.accelerator.reset_peak_memory_stats(0)


def reset_accumulated_memory_stats(device: Device = None) -> None:
    check_device(device)
    if is_initialized():
        torch.accelerator.reset_accumulated_memory_stats(0)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free bytes and all the bytes of the device."""
    check_device(device)
    return torch.accelerator.get_memory_info(0)


def empty_cache() -> None:
    if is_initialized():
        torch.accelerator.empty_cache()


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, figure in memory_stats(device).items():
        *path, last = name.split(".")
        reduce(lambda level, key: level.setdefault(key, {}), path, nested)[last] = figure
    return nested


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    rows = {
        "Allocated": (memory_allocated(device), max_memory_allocated(device)),
        "Reserved": (memory_reserved(device), max_memory_reserved(device)),
    }
    lines = [f"{'tpu:0, MiB':10} {'Current':>10} {'Peak':>10}"]
    lines += [
        f"{name:10} {now / 2**20:10.1f} {peak / 2**20:10.1f}" for name, (now, peak) in rows.items()
    ]
    return "\n".join(lines)


def device_memory_used(device: Device = None) -> int:
    free, total = mem_get_info(device)
    return total - free


def ipc_collect() -> None:
    """There is nothing to collect, since another process gets a copy of a tensor."""
