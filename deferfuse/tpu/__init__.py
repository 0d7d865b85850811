"""The `torch.tpu` module."""

import sys
from importlib import import_module
from types import ModuleType

from deferfuse.distributed import registration as _distributed
from deferfuse.frontends.device import identity as _identity
from deferfuse.frontends.device import registration as _device
from deferfuse.frontends.device import request as _request
from deferfuse.frontends.dynamo import backend as _compile
from deferfuse.record import modes as _modes
from deferfuse.record import startup as _startup
from deferfuse.record.context import Precision
from deferfuse.record.modes import EagerMode, set_eager_mode
from deferfuse.tpu import compiler, distributed, ops, optimizers, pallas, profiler
from deferfuse.tpu.devices import (
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from deferfuse.tpu.distributed import topology_aware_mesh
from deferfuse.tpu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from deferfuse.tpu.products import precision
from deferfuse.tpu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from deferfuse.tpu.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "EagerMode",
    "Event",
    "Precision",
    "Stream",
    "StreamContext",
    "allow_excess_precision",
    "compiler",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "eager_mode",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "ops",
    "optimizers",
    "pallas",
    "precision",
    "profiler",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
    "topology_aware_mesh",
]

allow_excess_precision: bool
eager_mode: EagerMode
default_generators: tuple[object, ...]

# Even a library that uses one of these has asked for the device.
_SETTINGS = {"eager_mode", "set_eager_mode", "precision", "allow_excess_precision", "init"}

# PyTorch calls these two by name. It calls the first even to ask for the current stream, so the
# device starts only with its first tensor.
_lazy_init = _device.require_shim
_is_in_bad_fork = _startup.is_in_bad_fork


class _Module(ModuleType):
    def __reduce__(self) -> tuple[object, ...]:
        """Ray pickles the modules that a function names, and knows only plain ones."""
        return import_module, (__name__,)

    @property
    def eager_mode(self) -> EagerMode:
        """The mode that holds on this thread. Assigning to it sets the mode of every thread."""
        return _modes.current_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        _modes.set_global_mode(mode)

    @property
    def allow_excess_precision(self) -> bool:
        """Whether XLA may skip rounding to a narrow float between the ops that it fuses."""
        return compiler._allows_excess_precision()

    @allow_excess_precision.setter
    def allow_excess_precision(self, allowed: bool) -> None:
        compiler._allow_excess_precision(allowed)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing saves the random state only of a device that says this."""
        return is_initialized()

    @property
    def default_generators(self) -> tuple[object, ...]:
        return (_device.require_shim().default_generator(),) if _identity.is_registered else ()


class _Unasked(_Module):
    """The module's class until the program has asked for the device, as its own use of it does."""

    def __getattribute__(self, name: str) -> object:
        if name in _SETTINGS:
            _request.ask()
        elif name in __all__:
            _request.note_use(sys._getframe(1))
        return ModuleType.__getattribute__(self, name)  # asking has changed its class

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS:
            _request.ask()
        ModuleType.__setattr__(self, name, value)


def _register() -> None:
    module = sys.modules[__name__]
    module.__class__ = _Module if _request.is_default() else _Unasked
    _request.when_asked(lambda: setattr(module, "__class__", _Module))
    _device.register(module)
    _compile.stand_in_for_inductor()
    _distributed.register()
    # Otherwise `import torch.tpu.distributed` would load a second copy.
    for each in (compiler, distributed, ops, optimizers, pallas, profiler):
        sys.modules.setdefault(each.__name__.replace("deferfuse", "torch"), each)
