"""Makes `accelerator="tpu"` mean this device in Lightning's Trainer and in Fabric.

The accelerator goes in Lightning's registry. Its connector then picks a strategy and a precision
plugin by fixed rules, in which "tpu" is PyTorch/XLA and any unknown device is the CPU or CUDA, so
those choices are wrapped. Where PyTorch/XLA has a TPU, the name stays with it.
"""

import importlib
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import lightning_connectors
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device.request import is_default
from deferfuse.tpu.devices import check_device, synchronize

_DEVICE = torch.device(DEVICE_NAME, 0)


class _Accelerator:
    """Lightning comes in four packages, each with its own base class to mix this with."""

    @staticmethod
    def name() -> str:
        return DEVICE_NAME

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> int:
        """The number of processes, each of which sees its own device as tpu:0."""
        text = str(devices).replace(" ", "")
        if text in ("-1", "[0]", "(0,)", "0,"):
            return 1
        if not text.isdecimal() or int(text) == 0:
            raise ValueError(
                f"`devices` must be a count with accelerator='tpu', not {devices!r}: "
                f"a process has one device, {_DEVICE}."
            )
        return int(text)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [_DEVICE] * devices

    def setup_device(self, device: torch.device) -> None:
        check_device(device)

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return dict(torch.accelerator.memory_stats())

    def teardown(self) -> None:
        synchronize()


def adapt(package: ModuleType) -> None:
    accelerators = importlib.import_module(f"{package.__name__}.accelerators")
    if accelerators.XLAAccelerator.is_available():
        return
    is_trainer = hasattr(package, "Trainer")
    registry = accelerators.AcceleratorRegistry if is_trainer else accelerators.ACCELERATOR_REGISTRY
    # Strategies that spawn processes pickle their accelerator, which is found again by this name.
    name = "TpuAccelerator"
    members = {"__module__": accelerators.__name__}
    vars(accelerators)[name] = type(name, (_Accelerator, accelerators.Accelerator), members)
    registry.register(
        DEVICE_NAME, vars(accelerators)[name], "deferfuse's tpu device", override=True
    )
    lightning_connectors.steer(package, is_trainer, _Accelerator, _DEVICE, is_default)
