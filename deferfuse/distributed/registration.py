"""Tells PyTorch about the `tpu_dist` backend. Importing this imports no jax."""

from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.config import BACKEND_NAME, DEVICE_NAME
from deferfuse.frontends.device import identity, request

_NAMES = BACKEND_NAME, DEVICE_NAME  # the first is the device's default


def _create(options: Any, backend_options: Any) -> Any:
    from deferfuse.distributed import group

    request.ask()
    return group.create(options)


class _Plugins(dict[str, Any]):
    """If `keys()` shows any outside backend, a group such as "cpu:gloo" gets no default one."""

    def keys(self) -> Any:
        return [name for name in self if name.lower() not in _NAMES]


def register() -> None:
    if torch.distributed.is_available() and identity.is_registered:
        patches.GROUP_PLUGINS.replace(_Plugins)
        for name in _NAMES:
            torch.distributed.Backend.register_backend(
                name, _create, extended_api=True, devices=["cpu", DEVICE_NAME]
            )
