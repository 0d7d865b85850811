"""Gives an optimizer its state before its first update, so that all its steps are one executable.

Recorded, the zeros of a new state would make the first step differ from the second, and the whole
forward and backward pass would be compiled for both.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from deferfuse.backends.pjrt import buffers
from deferfuse.compat import optimizers
from deferfuse.compat.torch_internals import DispatchMode, Op, is_faking, unobserved
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import identity
from deferfuse.frontends.device.tape import DEVICE, assign, base_of, tape
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.dtypes import FROM_TORCH
from deferfuse.ops.registry import aten
from deferfuse.record import modes
from deferfuse.runtime.runtime import runtime

# What each fills its result with. None stands for its last argument.
_FILLS = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.ones, aten.ones_like), 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full)),
}


def _filled(like: torch.Tensor, number: Any) -> torch.Tensor:
    """Unlike a batch, a state outlives the pending ops, so its size must not end their region."""
    target = torch.empty_like(like, device=DEVICE)
    if like.numel():
        kind, element = base_of(target), torch.full((), number, dtype=like.dtype, device="cpu")
        scalar = buffers.array_at(element, element.data_ptr(), ArrayType((), kind.dtype))
        assign(target, kind, runtime.fill(kind.shape, scalar))
        tape.mark_as_state(target)
    return target


class _FillsApart(DispatchMode):
    """Makes constant tensors at once, and records nothing."""

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_faking():
            return func(*args, **kwargs)  # DTensor is working out a result's shape
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        if func.overloadpacket in _FILLS:
            place = kwargs.get("device") or getattr(args[0], "device", None)
            if place is not None and place.type == DEVICE_NAME:
                with unobserved():
                    like = func(*args, **{**kwargs, "device": torch.device("meta")})
                    number = _FILLS[func.overloadpacket]
                    if like.dtype in FROM_TORCH:
                        return _filled(like, args[-1] if number is None else number)
        return func(*args, **kwargs)


def _start_momentum(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """SGD's first velocity is the gradient, which is also what it makes of a velocity of zero."""
    if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.device.type == DEVICE_NAME:
                state = optimizer.state[parameter]
                if state.get("momentum_buffer") is None and not parameter.grad.is_sparse:
                    state["momentum_buffer"] = torch.zeros_like(parameter.grad)


def _avoid_lists_that_raise(optimizer: Optimizer) -> None:
    """Off the CPU the default is foreach ops, which refuse a list of DTensors and other tensors."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and not (
            group.get("fused") or group.get("capturable")
        ):
            kinds = set(map(type, group["params"])) if sharded else set()
            if (len(kinds) > 1 and sharded in kinds) or optimizers.has_tensor_settings(group):
                group["foreach"] = False


@contextlib.contextmanager
def _making_state(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[None]:
    with _FillsApart():
        _start_momentum(optimizer, group)
        yield


def _mark_state(optimizer: Optimizer) -> None:
    """Such as one that was loaded from a checkpoint, so that its steps are the same executable."""
    for state in optimizer.state.values():
        for each in state.values() if isinstance(state, dict) else ():
            if type(each) is torch.Tensor and each.device == DEVICE and not each.is_sparse:
                tape.mark_as_state(each)


def before_step(optimizer: Any, *arguments: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _avoid_lists_that_raise(optimizer)
    fuses = identity.is_active() and modes.current_mode() is modes.EagerMode.DEFER_AND_FUSE
    if fuses and optimizers.has_new_state(optimizer):
        _mark_state(optimizer)
    if fuses and optimizers.is_before_first_step(optimizer, DEVICE_NAME):
        optimizers.make_state_within(optimizer, partial(_making_state, optimizer))
