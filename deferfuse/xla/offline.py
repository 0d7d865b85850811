"""Compiles a module for a TPU that is not here, in this process, which the compiler may abort."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import compiler
from jax._src.lib import xla_client

from deferfuse.xla.compiler import Module, Options


def compile_module(module: Module | bytes, devices: Sequence[Any], options: Options) -> Any:
    """Compile for one of `targets.devices`, or with a replica on each of several."""
    backend = devices[0].client
    settings = compiler.get_compile_options(
        num_replicas=len(devices),
        num_partitions=1,
        device_assignment=np.array([[device] for device in devices]),
        env_options_overrides=dict(options),  # type: ignore[arg-type]
        detailed_logging=False,
        backend=backend,
    )
    return backend.compile(
        module, executable_devices=xla_client.DeviceList(tuple(devices)), compile_options=settings
    )
