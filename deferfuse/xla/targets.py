"""TPUs that are not here: libtpu describes them, and compiles for them, without a chip."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from jax._src import hardware_utils
from jax.experimental import topologies

from deferfuse import config
from deferfuse.errors import DeviceUnavailableError

# The number of axes that each kind of slice has.
TARGETS = {"v5e": 2, "v5p": 3, "v6e": 2, "tpu7x": 3}


def tpu_chip_count() -> int:
    return int(hardware_utils.num_available_tpu_chips_and_device_id()[0])


def check_name(target: str) -> str:
    name = target.strip().lower() if isinstance(target, str) else None
    if name not in TARGETS:
        raise ValueError(f"{target!r} is not a known target. Choose from {', '.join(TARGETS)}.")
    return name


def require_libtpu() -> None:
    if importlib.util.find_spec("libtpu") is None:
        raise DeviceUnavailableError(
            "Compiling for a TPU needs libtpu. Install the `tpu` extra: deferfuse[tpu]."
        )


@contextlib.contextmanager
def without_a_chip() -> Iterator[None]:
    """libtpu must be loaded in here, unless it is to drive a chip."""
    config.keep_libtpu_offline()
    quiet = {
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5e-4",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    added = {name: value for name, value in quiet.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@cache
def devices(target: str, shape: tuple[int, ...] | None = None) -> tuple[Any, ...]:
    """The devices of one chip, or of a slice of this shape, such as (2, 2). They run nothing."""
    name = check_name(target)
    require_libtpu()
    sizes = [*(shape or ()), 1, 1, 1][: max(TARGETS[name], len(shape or ()))]
    # A process that drives one chip sees a slice of one chip.
    options = {} if shape else {"chips_per_host_bounds": (1, 1, 1)}
    with without_a_chip():
        topology = f"{name}:{'x'.join(map(str, sizes))}"
        return tuple(topologies.get_topology_desc(topology, "tpu", **options).devices)
