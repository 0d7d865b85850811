"""The memory functions of `torch.tpu`, as `torch.cuda` has them. `torch.accelerator` answers."""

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
