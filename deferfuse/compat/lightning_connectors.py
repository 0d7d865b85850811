"""Steers the private choices that Lightning's Trainer and Fabric make for an accelerator."""

import importlib
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import patches


def steer(
    package: ModuleType,
    is_trainer: bool,
    accelerator: type,
    device: torch.device,
    is_default: Callable[[], bool],
) -> None:
    """`package` is one of Lightning's four, which are two under two names each."""

    def part(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    def wrap(rows: list[patches.Patch]) -> Callable[[Callable[..., Any]], None]:
        """Replace a method, which may be static, by a function of the instance and the original."""
        patch = rows[not is_trainer]
        module = part(patch.module.split(".", 2)[2])
        owner = patch.owner(module)
        original = next(
            vars(each)[patch.name] for each in owner.__mro__ if patch.name in vars(each)
        )

        def replace(function: Callable[..., Any]) -> None:
            def method(self: Any = None) -> Any:
                return function(self, original.__get__(self, owner))

            patch.replace(lambda current: wraps(current)(method), module)

        return replace

    @wrap(patches.LIGHTNING_ACCELERATOR)
    def choose_accelerator(self: Any, original: Callable[[], str]) -> str:
        # A script that names a strategy, such as ddp_spawn, was written for other devices.
        plain = self is not None and self._strategy_flag == "auto"
        chosen = original()
        return device.type if chosen == "cpu" and plain and is_default() else chosen

    @wrap(patches.LIGHTNING_STRATEGY)
    def choose_strategy(self: Any, original: Callable[[], Any]) -> Any:
        if not isinstance(self.accelerator, accelerator):
            return original()
        if len(self._parallel_devices) > 1 or self._num_nodes_flag > 1:
            return "ddp"
        return part("strategies").SingleDeviceStrategy(device=device)

    @wrap(patches.LIGHTNING_PRECISION)
    def choose_precision(self: Any, original: Callable[[], Any]) -> Any:
        settings = vars(self)
        precision = settings.get("_precision_flag") or settings.get("_precision_input")
        given = settings.get("_precision_plugin_flag") or settings.get("_precision_instance")
        is_mixed = precision in ("16-mixed", "bf16-mixed")
        if isinstance(self.accelerator, accelerator) and is_mixed and given is None:
            return part("plugins").MixedPrecision(precision, device.type)
        return original()

    @wrap(patches.LIGHTNING_DEVICE_IDS)
    def device_ids(self: Any, original: Callable[[], Any]) -> Any:
        return None if self.root_device.type == device.type else original()
