"""Functional collectives whose C++ calls a method that a Python group cannot override."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deferfuse.compat import process_groups


def _all_gather_out(source: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
    if isinstance(group, str):
        group = process_groups.group_named(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    group.all_gather_single(out, source).wait()
    return out


@cache
def register() -> torch.library.Library:
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor_out", _all_gather_out, "PrivateUse1")
    return library
