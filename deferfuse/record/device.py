"""Registers the `tpu` device with PyTorch. It imports no jax: the first use of the device does."""

import os
import threading
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from deferfuse import config
from deferfuse.compat.untraced import untraced
from deferfuse.errors import DeviceUnavailableError
from deferfuse.record import shim as builder

NAME = "tpu"
# Their CPU kernels look only at sizes and strides.
_METADATA_OPS = (
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Tensor",
)

shim: Any = None
_failure: DeviceUnavailableError | None = None
_lock = threading.RLock()
_started_in: int | None = None  # the process that started XLA
_door: Any = None


class _Callbacks:
    """What the shim calls: `activate`, a function of the device's door, or `module.function`."""

    @untraced
    def __getattr__(self, name: str) -> Any:
        function = activate
        if name != "activate":
            door, (module, _, member) = activate(), name.rpartition(".")
            function = getattr(
                import_module(f"deferfuse.frontends.device.{module}") if module else door, member
            )
        setattr(self, name, untraced(function))
        return function


def register(module: ModuleType) -> DeviceUnavailableError | None:
    """Make `module` torch.tpu. If the device cannot work, return why; using it will raise that."""
    global shim, _failure
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        _failure = DeviceUnavailableError(
            f"PyTorch has room for one outside device, and `{taken}` has taken it."
        )
        return _failure
    try:
        shim = builder.load()
    except DeviceUnavailableError as error:
        _failure = error
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module)
    if shim is not None:
        # The device guard must be there before the process's first backward pass, even on the CPU.
        shim.install(_Callbacks(), _METADATA_OPS)
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        torch.set_autocast_dtype(NAME, torch.bfloat16)
    return _failure


def require_shim() -> Any:
    if shim is None:
        raise DeviceUnavailableError(str(_failure))
    return shim


def is_own_index(index: int) -> bool:
    """Whether `tpu:index` is this process's device, which CUDA scripts call by their local rank."""
    if index <= 0:
        return True
    local_rank = config.local_rank()
    if (
        local_rank is None
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        return index == torch.distributed.get_rank()
    return index == local_rank


def is_in_bad_fork() -> bool:
    return _started_in not in (None, os.getpid())


def is_active() -> bool:
    return _door is not None and not is_in_bad_fork()


@untraced
def start_runtime() -> None:
    """Open the platform and load the lowerings, for either door."""
    global _started_in
    if is_in_bad_fork():
        raise DeviceUnavailableError(
            "The tpu device cannot be used in a forked child of a process that has used it. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )
    with _lock:
        if _started_in is None:
            builder.check_torch_version()
            from deferfuse.record import startup

            startup.start()
            _started_in = os.getpid()


def is_started() -> bool:
    return _started_in == os.getpid()


@untraced
def activate() -> Any:
    """Start the device on its first use, and return its door."""
    global _door
    if not is_active():
        require_shim()
        start_runtime()
        with _lock:
            if _door is None:
                from deferfuse.frontends.device import frontend

                frontend.open_door()
                _door = frontend
    return _door
