"""The private names of `torch.distributed` that a process group in Python needs."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def gloo_on(host: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """By default gloo would listen on the address of the machine's name."""
    settings: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    settings._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    settings._timeout, settings._threads = timeout, 2
    return dist.ProcessGroupGloo(store, rank, size, settings)


def echoing_backend(rank: int, size: int) -> Any:
    """It talks to nobody. A gather repeats this rank's part, and a reduction changes nothing."""
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def serve_cpu_tensors(group: dist.ProcessGroup, gloo: Any) -> None:
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def gathered(rows: torch.Tensor, size: int, name: str) -> torch.Tensor:
    """Unlike the public collectives, these two are traced by every release of Dynamo."""
    ops = torch.ops._c10d_functional
    result: torch.Tensor = ops.wait_tensor(ops.all_gather_into_tensor(rows, size, name))
    return result


def scattered(rows: torch.Tensor, reduction: str, size: int, name: str) -> torch.Tensor:
    ops = torch.ops._c10d_functional
    result: torch.Tensor = ops.wait_tensor(ops.reduce_scatter_tensor(rows, reduction, size, name))
    return result


def was_backend_named() -> bool:
    """While a group is made: whether the user asked for its backend, or for none."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return frame is None or frame.f_locals.get("backend") != dist.Backend.UNDEFINED
