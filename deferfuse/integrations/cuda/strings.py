"""Where PyTorch takes "cuda" or "nccl" as text, it gets the device's names."""

from collections.abc import Callable
from typing import Any

import torch

from deferfuse.compat import device_names, patches
from deferfuse.config import BACKEND_NAME, DEVICE_NAME
from deferfuse.record import native

_BEFORE_CUDAS_OWN = 19  # a deserializer's priority


def _renamed(name: Any) -> Any:
    is_cuda = isinstance(name, str) and (name == "cuda" or name.startswith("cuda:"))
    return DEVICE_NAME if is_cuda else name


def _with_device(
    original: Callable[..., Any], self: Any, device: Any = "cuda", *arguments: Any, **keywords: Any
) -> Any:
    return original(self, _renamed(keywords.pop("device_type", device)), *arguments, **keywords)


def _autocast(
    original: Callable[..., None],
    self: Any,
    device_type: str,
    dtype: Any = None,
    *rest: Any,
    **more: Any,
) -> None:
    if device_type == "cuda" and dtype is None and not torch.is_autocast_enabled(DEVICE_NAME):
        dtype = torch.float16  # CUDA's default, which is not the device's
    original(self, _renamed(device_type), dtype, *rest, **more)


def _backend(original: Callable[..., str], cls: type, name: Any) -> str:
    if isinstance(name, str) and ("nccl" in name.lower() or "cuda:" in name):
        name = BACKEND_NAME  # it takes CPU tensors too, and so serves for "cpu:gloo,cuda:nccl"
    return original(cls, name)


def _start_group(
    original: Callable[..., None], *arguments: Any, device_id: Any = None, **options: Any
) -> None:
    if device_id is not None:
        torch.cuda.set_device(device_id)
    original(*arguments, **options)


def _restore(storage: Any, location: str) -> Any:
    if _renamed(location) == location:
        return None
    return torch.serialization.default_restore_location(storage, DEVICE_NAME)


def install() -> None:
    device_names.parse_cuda_as_device(native.shim)
    patches.KERNEL_KEYS.wrap(lambda original, name: "CUDA" if name == "cuda" else original(name))
    patches.AUTOCAST.wrap(_autocast)
    patches.IS_AUTOCASTING.wrap(lambda original, device_type=DEVICE_NAME: original(device_type))
    patches.AUTOCAST_DTYPE.wrap(lambda original: torch.get_autocast_dtype(DEVICE_NAME))
    patches.SCALER.wrap(_with_device)
    torch.serialization.register_package(_BEFORE_CUDAS_OWN, lambda storage: None, _restore)
    if torch.distributed.is_available():
        patches.BACKEND_NAMES.wrap(_backend)
        patches.GROUP_START.wrap(_start_group)
        patches.MESH.wrap(_with_device)
