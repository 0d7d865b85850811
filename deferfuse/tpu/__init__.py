"""The `torch.tpu` module."""

import sys
from collections.abc import Callable as _Callable
from importlib import import_module
from types import ModuleType

import torch as _torch

from deferfuse.compat import patches as _patches
from deferfuse.distributed import registration as _distributed
from deferfuse.frontends.device import identity as _identity
from deferfuse.frontends.device import registration as _device
from deferfuse.frontends.device import request as _request
from deferfuse.frontends.dynamo import backend as _compile
from deferfuse.record import modes as _modes
from deferfuse.record import startup as _startup
from deferfuse.record.context import Precision
from deferfuse.record.modes import EagerMode, set_eager_mode
from deferfuse.tpu import absent as _absent
from deferfuse.tpu import amp, compiler, distributed, nvtx, ops, optimizers, pallas, profiler
from deferfuse.tpu.devices import (
    TpuVersion,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
    synchronize,
)
from deferfuse.tpu.distributed import topology_aware_mesh
from deferfuse.tpu.layouts import LayoutContext, TpuLayout, get_device_layout_if_materialized
from deferfuse.tpu.memory import (
    device_memory_used,
    empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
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
    is_current_stream_capturing,
    make_graphed_callables,
    set_stream,
    stream,
)

__all__ = [
    "EagerMode",
    "Event",
    "LayoutContext",
    "OutOfMemoryError",
    "Precision",
    "Stream",
    "StreamContext",
    "TpuLayout",
    "TpuVersion",
    "allow_excess_precision",
    "amp",
    "can_device_access_peer",
    "compiler",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_memory_used",
    "device_of",
    "distributed",
    "eager_mode",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_layout_if_materialized",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "has_half",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "nvtx",
    "ops",
    "optimizers",
    "pallas",
    "precision",
    "profiler",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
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

OutOfMemoryError = _torch.OutOfMemoryError
has_half = True
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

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


def __getattr__(name: str) -> object:
    if name in _torch.cuda.__all__ or name == "Graph":
        _absent.refuse(f"torch.tpu.{name}")
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")


def _new_graph(original: _Callable[..., object], *arguments: object, **keywords: object) -> object:
    if is_available():
        _absent.refuse("torch.accelerator.Graph")
    return original(*arguments, **keywords)


def _register() -> None:
    module = sys.modules[__name__]
    module.__class__ = _Module if _request.is_default() else _Unasked
    _request.when_asked(lambda: setattr(module, "__class__", _Module))
    _device.register(module)
    _compile.stand_in_for_inductor()
    _distributed.register()
    if hasattr(_torch.accelerator, "Graph"):
        _patches.GRAPHS.wrap(_new_graph)
    # Otherwise `import torch.tpu.distributed` would load a second copy.
    for each in (amp, compiler, distributed, nvtx, ops, optimizers, pallas, profiler):
        sys.modules.setdefault(each.__name__.replace("deferfuse", "torch"), each)
