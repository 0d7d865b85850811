"""Lets FlexAttention take the device. Many libraries import it, so this loads nothing else."""

import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.compat.torch_internals import (
    DEVICE_AUTOCAST,
    Key,
    forget_warning,
    has_own_dispatch,
    higher_order_op,
    is_transformed,
)
from deferfuse.compat.untraced import untraced
from deferfuse.config import DEVICE_NAME

_joints: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _joint_once(original: Callable[..., Any], score_mod: Any, indices: Any, captured: Any) -> Any:
    is_eager = indices[0].device.type == DEVICE_NAME and not has_own_dispatch(indices[0])
    if not is_eager or is_transformed() or not isinstance(score_mod, torch.fx.GraphModule):
        return original(score_mod, indices, captured)
    types = tuple(
        (each.shape, each.dtype, each.requires_grad) if isinstance(each, torch.Tensor) else each
        for each in (indices[0], *captured)
    )
    known = _joints.setdefault(score_mod, {})
    if types not in known:
        known[types] = original(score_mod, indices, captured)[1]
    return score_mod, known[types]


def _autocast(*arguments: Any) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE_NAME)
    narrow = [each if each.dtype == torch.float64 else each.to(dtype) for each in arguments[:3]]
    with torch.autocast(DEVICE_NAME, enabled=False):
        return higher_order_op("flex_attention")(*narrow, *arguments[3:])


@untraced
def _on_device(direction: str, *arguments: Any) -> Any:
    from deferfuse.frontends.device import flex_attention

    return getattr(flex_attention, direction)(*arguments)


def adapt(module: ModuleType) -> None:
    def validate(original: Callable[..., None], query: torch.Tensor, *others: Any) -> None:
        if query.device.type != DEVICE_NAME:
            original(query, *others)
        elif not torch.compiler.is_compiling():
            # It would say that an eager call holds all its scores.
            forget_warning(module, "flex_attention_performance")

    patches.FLEX_DEVICES.wrap(validate, module)
    patches.FLEX_GRADIENTS.wrap(_joint_once)
    forward, backward = map(higher_order_op, ("flex_attention", "flex_attention_backward"))
    forward.py_impl(DEVICE_AUTOCAST)(_autocast)
    forward.py_impl(Key.PrivateUse1)(partial(_on_device, "forward"))
    backward.py_impl(Key.PrivateUse1)(partial(_on_device, "backward"))
