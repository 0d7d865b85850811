"""Registers the `tpu` device with PyTorch. It imports no jax: the first use of the device does."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from deferfuse.compat import torch_internals
from deferfuse.compat.untraced import untraced
from deferfuse.config import DEVICE_NAME
from deferfuse.errors import DeviceUnavailableError
from deferfuse.frontends.device import beside_cuda, identity, request
from deferfuse.record import native, startup

# Their CPU kernels look only at sizes and strides.
_METADATA_OPS = (
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Tensor",
)

_failure: DeviceUnavailableError | None = None


class _Callbacks:
    """What the shim calls: `activate`, or `module.function` of this package."""

    @untraced
    def __getattr__(self, name: str) -> Any:
        function = activate
        if name != "activate":
            activate()
            module, _, member = name.rpartition(".")
            function = getattr(import_module(f".{module}", __package__), member)
        setattr(self, name, untraced(function))
        return function


def register(module: ModuleType) -> None:
    """Make `module` torch.tpu. If the device cannot work, using it will say why."""
    global _failure
    taken = torch_internals.outside_backend_name()
    if taken != "privateuseone":
        _failure = DeviceUnavailableError(
            f"PyTorch has room for one outside device, and `{taken}` has taken it."
        )
        return
    _failure = native.failure
    torch.utils.rename_privateuse1_backend(DEVICE_NAME)
    torch_internals.register_device_module(DEVICE_NAME, module)
    if native.shim is not None:
        native.shim.install_device(_Callbacks(), _METADATA_OPS)
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        torch.set_autocast_dtype(DEVICE_NAME, torch.bfloat16)
        identity.is_registered = True
        beside_cuda.install()
        os.register_at_fork(after_in_child=torch_internals.forget_autograd_threads)


def require_shim() -> Any:
    if not identity.is_registered:
        raise DeviceUnavailableError(str(_failure))
    return native.shim


@untraced
def activate() -> None:
    """Start the device, on its first use."""
    if not identity.is_active():
        require_shim()
        request.ask()
        with startup.undisturbed():
            startup.start()
            if not identity.is_active():
                from deferfuse.frontends.device import frontend

                frontend.activate()
                identity.active_in = os.getpid()


@untraced
def synchronize(raises: bool = True) -> None:
    require_shim()
    if identity.is_active():
        from deferfuse.frontends.device import frontend

        frontend.synchronize(raises)
