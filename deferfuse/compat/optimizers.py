"""Reaches the moment at which one of PyTorch's optimizers makes its state."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from deferfuse.compat import patches

_PLAIN = {torch.Tensor, torch.nn.Parameter}

_seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_states: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[int, int]] = (
    weakref.WeakKeyDictionary()
)


def has_tensor_settings(group: dict[str, Any]) -> bool:
    """The foreach forms refuse some, such as Adam's betas, which the CPU's default takes."""
    settings = (value for name, value in group.items() if name not in ("params", "lr"))
    items = (each for value in settings for each in (value if type(value) is tuple else [value]))
    return any(isinstance(each, torch.Tensor) for each in items)


def takes_lists(optimizer: Any) -> bool:
    """Whether foreach ops can stand in for those that it would run on the CPU."""
    return not any(
        has_tensor_settings(group) or not {*map(type, group["params"])} <= _PLAIN
        for group in optimizer.param_groups
    )


def has_new_state(optimizer: Any) -> bool:
    """Whether one of PyTorch's optimizers has loaded or made a state since it was last asked."""
    now = id(optimizer.state), len(optimizer.state)
    if _states.get(optimizer) == now or not hasattr(type(optimizer), patches.OPTIMIZER_STATE.name):
        return False
    _states[optimizer] = now
    return True


def is_before_first_step(optimizer: Any, device_type: str) -> bool:
    """True once, for an optimizer that has parameters of this device type."""
    if optimizer in _seen:
        return False
    groups = optimizer.param_groups
    if not any(each.device.type == device_type for group in groups for each in group["params"]):
        return False
    _seen.add(optimizer)
    return True


def make_state_within(
    optimizer: Any, scope: Callable[[dict[str, Any]], AbstractContextManager[Any]]
) -> None:
    """In its next step only. The state is made for each group, once the closure has run."""
    name = patches.OPTIMIZER_STATE.name
    if not hasattr(type(optimizer), name) or name in vars(optimizer):
        return

    def init_group(group: dict[str, Any], *lists: Any, **options: Any) -> Any:
        if group is optimizer.param_groups[-1]:
            delattr(optimizer, name)
        with scope(group):
            return getattr(type(optimizer), name)(optimizer, group, *lists, **options)

    setattr(optimizer, name, init_group)
