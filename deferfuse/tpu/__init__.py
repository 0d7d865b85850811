"""The `torch.tpu` module."""

import sys
from types import ModuleType

from deferfuse.record import device as _device
from deferfuse.record import modes as _modes
from deferfuse.record.modes import EagerMode, set_eager_mode
from deferfuse.tpu import pallas
from deferfuse.tpu.devices import (
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from deferfuse.tpu.random import (
    get_rng_state,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
)

__all__ = [
    "EagerMode",
    "current_device",
    "default_generators",
    "device",
    "device_count",
    "eager_mode",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "pallas",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "synchronize",
]

eager_mode: EagerMode
default_generators: tuple[object, ...]

# PyTorch calls these two by name.
_lazy_init = _device.activate
_is_in_bad_fork = _device.is_in_bad_fork


class _Module(ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        """The mode that holds on this thread. Assigning to it sets the mode of every thread."""
        return _modes.current_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        _modes.set_global_mode(mode)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing saves the random state only of a device that says this."""
        return is_initialized()

    @property
    def default_generators(self) -> tuple[object, ...]:
        return (_device.shim.default_generator(),) if is_available() else ()


def _register() -> None:
    module = sys.modules[__name__]
    module.__class__ = _Module
    pallas._register()
    _device.register(module)
