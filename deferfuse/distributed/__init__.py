"""The `tpu_dist` process group. Importing this imports no jax."""

from typing import Any

import torch

from deferfuse.record import device

BACKEND = "tpu_dist"


def _create(options: Any, backend_options: Any) -> Any:
    from deferfuse.distributed import group

    return group.create(options)


def register() -> None:
    if torch.distributed.is_available() and device.shim is not None:
        torch.distributed.Backend.register_backend(
            BACKEND, _create, extended_api=True, devices=["cpu", device.NAME]
        )
