"""Lets safetensors load onto "tpu".

Its list of device names is compiled in. It also takes a bare index, which PyTorch reads as the
current accelerator.
"""

from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.tpu.devices import check_device


def _translated(device: Any) -> Any:
    is_named = str(device).partition(":")[0] in (DEVICE_NAME, "cuda")
    if not is_named or torch.device(device).type != DEVICE_NAME:
        return device
    check_device(device)
    return 0


class _StandIn(type):
    """The original class cannot be subclassed. Calling this one makes an instance of it."""

    __wrapped__: type

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = _translated(options["device"])
        elif len(arguments) > 2:
            arguments = (*arguments[:2], _translated(arguments[2]), *arguments[3:])
        return cls.__wrapped__(*arguments, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__wrapped__)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.__wrapped__, name)


def adapt(module: ModuleType) -> None:
    original = patches.SAFETENSORS.current(module)
    if not isinstance(original, _StandIn):
        members = {"__wrapped__": original, "__doc__": original.__doc__}
        patches.SAFETENSORS.replace(lambda _: _StandIn("safe_open", (), members), module)
