"""The device functions of `torch.tpu`, as `torch.cuda` has them."""

import enum
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import identity, request
from deferfuse.frontends.device import registration as registration

Device = torch.device | str | int | None

# That of the first GPUs with both bfloat16 and float8, which is what scripts test it for.
_CAPABILITY_OFF_A_GPU = "8.9"


class TpuVersion(enum.Enum):
    """Each value is the start of the names that PjRt gives such a chip."""

    V5E = "TPU v5 lite", "TPU v5e"
    V5P = ("TPU v5",)
    V6E = ("TPU v6",)
    V7 = "TPU7", "TPU v7"
    V8I = "TPU8i", "TPU v8i"
    V8T = "TPU8t", "TPU v8t"


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str  # what really runs the ops: tpu, cuda or cpu
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int = 1

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.total_memory

    @property
    def version(self) -> TpuVersion | None:
        return next((each for each in TpuVersion if self.name.startswith(each.value)), None)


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


class device(AbstractContextManager[None]):
    def __init__(self, device: Device) -> None:
        check_device(device)

    def __exit__(self, *exception: object) -> None:
        """The one device stays current."""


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

    own = client.device()
    major, minor = map(int, getattr(own, "compute_capability", _CAPABILITY_OFF_A_GPU).split("."))
    return DeviceProperties(
        own.device_kind, client.backend().name, client.total_memory(), major, minor
    )


def get_device_capability(device: Device = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    return False


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return identity.is_registered


def is_tf32_supported() -> bool:
    """Whether float32 products can be given less precision, for speed."""
    registration.activate()
    from deferfuse.backends.pjrt import client

    return not client.backend().is_host


def init() -> None:
    """Start the device now, rather than at its first use."""
    registration.activate()
