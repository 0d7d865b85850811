"""Makes `accelerator="tpu"` mean this device in Lightning's Trainer and in Fabric.

The accelerator goes in Lightning's registry. Its connector then picks a strategy and a precision
plugin by fixed rules, in which "tpu" is PyTorch/XLA and any unknown device is the CPU or CUDA, so
those choices are wrapped. Where PyTorch/XLA has a TPU, the name stays with it.
"""

import importlib
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from deferfuse.record.device import NAME
from deferfuse.tpu.devices import check_device, is_available, synchronize

_DEVICE = torch.device(NAME, 0)


class _Accelerator:
    """Lightning comes in four packages, each with its own base class to mix this with."""

    @staticmethod
    def name() -> str:
        return NAME

    @staticmethod
    def is_available() -> bool:
        return is_available()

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


def _wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method by a function that takes the instance and the bound original."""
    original = next(vars(each)[name] for each in owner.__mro__ if name in vars(each))

    def replace(function: Callable[..., Any]) -> None:
        @wraps(getattr(owner, name))
        def method(self: Any = None) -> Any:
            return function(self, original.__get__(self, owner))

        setattr(owner, name, method)

    return replace


def _steer(connector: type, strategies: ModuleType, plugins: ModuleType) -> None:
    @_wrap(connector, "_choose_auto_accelerator")
    def choose_accelerator(self: Any, original: Callable[[], str]) -> str:
        # A script that names a strategy, such as ddp_spawn, was written for other devices.
        plain = self is not None and self._strategy_flag == "auto"
        chosen = original()
        return NAME if chosen == "cpu" and plain else chosen

    @_wrap(connector, "_choose_strategy")
    def choose_strategy(self: Any, original: Callable[[], Any]) -> Any:
        if not isinstance(self.accelerator, _Accelerator):
            return original()
        if len(self._parallel_devices) > 1 or self._num_nodes_flag > 1:
            return "ddp"
        return strategies.SingleDeviceStrategy(device=_DEVICE)

    @_wrap(connector, "_check_and_init_precision")
    def choose_precision(self: Any, original: Callable[[], Any]) -> Any:
        settings = vars(self)
        precision = settings.get("_precision_flag") or settings.get("_precision_input")
        given = settings.get("_precision_plugin_flag") or settings.get("_precision_instance")
        is_mixed = precision in ("16-mixed", "bf16-mixed")
        if isinstance(self.accelerator, _Accelerator) and is_mixed and given is None:
            return plugins.MixedPrecision(precision, NAME)
        return original()


def _keep_ddp_off_cuda(strategy: type, name: str) -> None:
    @_wrap(strategy, name)
    def device_ids(self: Any, original: Callable[[], Any]) -> Any:
        """With ids, Lightning builds the DDP module on a CUDA stream."""
        return None if self.root_device.type == NAME else original()


def adapt(package: ModuleType) -> None:
    def part(name: str) -> ModuleType:
        return importlib.import_module(f"{package.__name__}.{name}")

    accelerators, strategies = part("accelerators"), part("strategies")
    if accelerators.XLAAccelerator.is_available():
        return
    if hasattr(package, "Trainer"):
        registry, device_ids = accelerators.AcceleratorRegistry, "determine_ddp_device_ids"
        connector = part("trainer.connectors.accelerator_connector")._AcceleratorConnector
    else:
        registry, device_ids = accelerators.ACCELERATOR_REGISTRY, "_determine_ddp_device_ids"
        connector = part("connector")._Connector

    # Strategies that spawn processes pickle their accelerator, which is found again by this name.
    name = "TpuAccelerator"
    members = {"__module__": accelerators.__name__}
    vars(accelerators)[name] = type(name, (_Accelerator, accelerators.Accelerator), members)
    registry.register(NAME, vars(accelerators)[name], "deferfuse's tpu device", override=True)
    _steer(connector, strategies, part("plugins"))
    _keep_ddp_off_cuda(strategies.DDPStrategy, device_ids)
