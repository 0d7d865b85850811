"""Gives an optimizer its state before its first update, so that all its steps are one executable.

Recorded, the zeros of a new state would make the first step differ from the second, and the whole
forward and backward pass would be compiled for both.
"""

import sys
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import aten
from deferfuse.ops.schemas import Op
from deferfuse.record import device, host_memory, modes
from deferfuse.record.recorder import unobserved
from deferfuse.runtime.launcher import launcher

_FILLS = frozenset(
    {aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like}
    | {aten.full, aten.full_like, aten.new_full}
)
_seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _upload(host: torch.Tensor) -> torch.Tensor:
    """Unlike a batch, a state outlives the pending ops, so its size must not end their region."""
    from deferfuse.frontends.device import transfers

    target = torch.empty_like(host, device=transfers.DEVICE)
    if host.numel():
        kind = transfers.base_of(target)
        value = launcher.upload(host_memory.array_at(host, host.data_ptr(), kind))
        transfers.shim.assign(target, (kind.shape, TO_TORCH[kind.dtype]), value)
    return target


class _UploadFills(TorchDispatchMode):
    """Makes constant tensors on the host and uploads them, which records nothing."""

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode() is not None:
            return func(*args, **kwargs)  # DTensor is working out a result's shape
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        if func.overloadpacket in _FILLS:
            place = kwargs.get("device") or getattr(args[0], "device", None)
            if place is not None and place.type == device.NAME:
                with unobserved():
                    return _upload(func(*args, **{**kwargs, "device": torch.device("cpu")}))
        return func(*args, **kwargs)


def _start_momentum(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """SGD's first velocity is the gradient, which is also what it makes of a velocity of zero."""
    if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.device.type == device.NAME:
                state = optimizer.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter.grad)


def _separate_dtensors(optimizer: Optimizer) -> None:
    """Off the CPU the default is foreach ops, which refuse a list of DTensors and other tensors."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for group in optimizer.param_groups if sharded is not None else ():
        if group.get("foreach", False) is None and not group.get("fused"):
            kinds = set(map(type, group["params"]))
            if len(kinds) > 1 and sharded in kinds:
                group["foreach"] = False


def before_step(optimizer: Any, *arguments: Any) -> None:
    """PyTorch's optimizers make their state in `_init_group`, once the closure has run."""
    if torch.compiler.is_compiling():
        return
    _separate_dtensors(optimizer)
    if optimizer in _seen:
        return
    _seen.add(optimizer)
    fuses = device.is_active() and modes.current_mode() is modes.EagerMode.DEFER_AND_FUSE
    if not fuses or not hasattr(type(optimizer), "_init_group") or "_init_group" in vars(optimizer):
        return

    def init_group(group: dict[str, Any], *lists: Any, **options: Any) -> Any:
        if group is optimizer.param_groups[-1]:
            del optimizer._init_group
        with _UploadFills():
            _start_momentum(optimizer, group)
            return type(optimizer)._init_group(optimizer, group, *lists, **options)

    optimizer._init_group = init_group
