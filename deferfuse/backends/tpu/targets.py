"""TPUs that are not here: libtpu describes them, and compiles for them, without a chip."""

import importlib.util
from functools import cache
from typing import Any

from deferfuse.backends.tpu import chips, worker
from deferfuse.errors import DeviceUnavailableError

# The number of axes that each kind of slice has.
TARGETS = {"v5e": 2, "v5p": 3, "v6e": 2, "tpu7x": 3}

# What libtpu must find when it is loaded to drive no chip.
WITHOUT_A_CHIP = {
    # It would ask a cloud metadata server where it is, and warn of these two if it may not.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    # It would write logs, and take a lock that keeps other processes from loading it.
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def check_name(target: str) -> str:
    name = target.strip().lower() if isinstance(target, str) else ""
    if name not in TARGETS:
        raise ValueError(f"{target!r} is not a known target. Choose from {', '.join(TARGETS)}.")
    return name


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def require_libtpu() -> None:
    if not has_libtpu():
        raise DeviceUnavailableError(
            "Compiling for a TPU needs libtpu, which is built for Linux on x86-64. "
            "Install the `tpu` extra: pip install 'deferfuse[tpu]'"
        )


def topology(target: str, shape: tuple[int, ...] | None = None) -> tuple[str, bool]:
    """libtpu's name for a slice, and whether it is the lone chip that one process sees."""
    name = check_name(target)
    sizes = [*(shape or ()), 1, 1, 1][: max(TARGETS[name], len(shape or ()))]
    return f"{name}:{'x'.join(map(str, sizes))}", not shape


@cache
def devices(target: str, shape: tuple[int, ...] | None = None) -> tuple[Any, ...]:
    """The devices of one chip, or of a slice of this shape, such as (2, 2). They run nothing."""
    described = topology(target, shape)
    require_libtpu()
    with chips.loading_libtpu(WITHOUT_A_CHIP):
        return worker.topology_devices(*described)


def slice_for(target: str, count: int) -> tuple[int, ...] | None:
    """The shape of the smallest slice with `count` devices, or None where one is enough."""
    shape = [2, 2, 1][: TARGETS[check_name(target)]]
    while count > 1 and len(devices(target, tuple(shape))) < count:
        shape[len(shape) - 1 - shape[::-1].index(min(shape))] *= 2
    return tuple(shape) if count > 1 else None
