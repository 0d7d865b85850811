"""The questions by which code finds CUDA. A script hears yes, and an installed library hears no.

A script asks in order to choose a device. A library also asks in order to choose a CUDA kernel.
"""

import codecs
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from deferfuse import config, tpu
from deferfuse.compat import device_names, patches
from deferfuse.config import DEVICE_NAME
from deferfuse.errors import is_users

# It asks only to choose a device, and would choose the CPU.
_packages = {"sentence_transformers"}
_scripts: dict[str, bool] = {}  # by file


class _EitherType(str):
    """A device's `type`, as a script sees it. It equals both names, and is found by "cuda"."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in ("cuda", DEVICE_NAME)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash("cuda")

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain text, by the one function that gives it and that `torch.load` allows."""
        return codecs.encode, (codecs.encode("cuda", "rot13"), "rot13")


def _is_script(frame: FrameType) -> bool:
    if (path := frame.f_code.co_filename) not in _scripts:
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        _scripts[path] = is_users(frame) or package in _packages - {"torch", "deferfuse"}
    return _scripts[path]


def _by_caller(for_scripts: Callable[[], Any], for_libraries: Any) -> Callable[[], Any]:
    return lambda: for_scripts() if _is_script(sys._getframe(1)) else for_libraries


def install(packages: list[str]) -> None:
    _packages.update(packages)
    true_type, either = patches.DEVICE_TYPE.current().__get__, _EitherType(DEVICE_NAME)

    def device_type(device: torch.device) -> str:
        kind: str = true_type(device)
        return either if kind == DEVICE_NAME and _is_script(sys._getframe(1)) else kind

    def is_cuda(tensor: torch.Tensor) -> bool:
        return _is_script(sys._getframe(1)) and tensor.device.type == DEVICE_NAME

    device_names.set_on_builtin(torch.device, "type", property(device_type))
    patches.IS_CUDA.replace(lambda _: property(is_cuda))
    cuda = patches.CUDA_NAMES.owner()
    cuda.is_available = _by_caller(tpu.is_available, False)
    cuda.is_initialized = _by_caller(tpu.is_initialized, False)
    # A rank takes the device of its local rank.
    cuda.device_count = _by_caller(config.local_world_size, 0)
    if torch.distributed.is_available():
        patches.HAS_NCCL.replace(lambda _: _by_caller(tpu.is_available, False))
