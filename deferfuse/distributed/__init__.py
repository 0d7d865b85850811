"""The `tpu_dist` process group. Importing this imports no jax."""

from typing import Any

import torch

from deferfuse.record import device

BACKEND = "tpu_dist"


def _create(options: Any, backend_options: Any) -> Any:
    from deferfuse.distributed import group

    return group.create(options)


class _Plugins(dict[str, Any]):
    """If `keys()` shows any outside backend, a group such as "cpu:gloo" gets no default one."""

    def keys(self) -> Any:
        return [name for name in self if name != BACKEND.upper()]


def register() -> None:
    if torch.distributed.is_available() and device.shim is not None:
        backends = torch.distributed.Backend
        backends._plugins = _Plugins(backends._plugins)
        backends.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", device.NAME])
