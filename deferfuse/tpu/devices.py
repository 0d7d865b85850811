"""The device functions of `torch.tpu`, as `torch.cuda` has them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import identity, request
from deferfuse.frontends.device import registration as registration

Device = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str  # what really runs the ops: tpu, cuda or cpu
    total_memory: int
    multi_processor_count: int = 1


def check_device(device: Device) -> None:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != DEVICE_NAME:
            raise ValueError(f"Expected a tpu device, but got: {device}")
        device = device.index
    if device is not None and not identity.is_own_index(device):
        raise ValueError(f"tpu:{device} does not exist: a process has one device, tpu:0.")


def require_on_device(name: str, *tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if tensor.device.type != DEVICE_NAME:
            raise RuntimeError(f"{name} expected tpu tensors, but got one on {tensor.device}.")


def is_available() -> bool:
    return identity.is_registered and request.is_default()


def is_initialized() -> bool:
    return identity.is_active()


def device_count() -> int:
    return int(identity.is_registered)


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    check_device(device)


@contextmanager
def device(device: Device) -> Iterator[None]:
    check_device(device)
    yield


def device_of(obj: torch.Tensor | torch.UntypedStorage) -> AbstractContextManager[None]:
    return device(obj.device if obj.device.type == DEVICE_NAME else None)


def synchronize(device: Device = None) -> None:
    """Launch all that is pending, and wait for it."""
    check_device(device)
    registration.synchronize()


def get_device_properties(device: Device = None) -> DeviceProperties:
    check_device(device)
    registration.activate()
    from deferfuse.backends.pjrt import client

    return DeviceProperties(
        client.device().device_kind, client.backend().name, client.total_memory()
    )


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return identity.is_registered


def init() -> None:
    """Start the device now, rather than at its first use."""
    registration.activate()
