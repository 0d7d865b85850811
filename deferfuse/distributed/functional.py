"""Functional collectives whose C++ calls a method that a Python group cannot override."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_gather_out(source: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    group._allgather_base(out, source).wait()
    return out


@cache
def register() -> torch.library.Library:
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor_out", _all_gather_out, "PrivateUse1")
    return library
