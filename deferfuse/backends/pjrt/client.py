"""Chooses the platform, and describes the device that it supplies."""

import contextlib
import logging
import os
import re
import resource
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib

from deferfuse import config
from deferfuse.backends.base import Backend
from deferfuse.backends.cpu.backend import CpuBackend
from deferfuse.backends.cuda.backend import CudaBackend
from deferfuse.backends.offline import targets
from deferfuse.backends.tpu import chips, slices
from deferfuse.backends.tpu.backend import TpuBackend
from deferfuse.compat import jax_internals
from deferfuse.errors import DeviceUnavailableError

logger = logging.getLogger("deferfuse")

TPU, CUDA, CPU = TpuBackend(), CudaBackend(), CpuBackend()
BACKENDS = {each.name: each for each in (TPU, CUDA, CPU)}

_aim: ContextVar[Any] = ContextVar("aim", default=None)
_planned_target: str | None = None
_adopted: Any = None


def _open(chosen: Backend) -> tuple[Backend, Any]:
    with contextlib.nullcontext() if jax_internals.has_started() else chosen.starting():
        try:
            return chosen, chosen.own_device(jax.local_devices(backend=chosen.name))
        except (RuntimeError, AssertionError) as error:
            raise DeviceUnavailableError(
                f"The {chosen.name} platform is not available: {error}\n"
                f"{chosen.why_unavailable()} Set DEFERFUSE_PLATFORM to choose another platform."
            ) from error


def _discover() -> tuple[Backend, Any]:
    slices.check()
    chosen, chip_count = config.platform(), chips.count()
    if not chip_count:
        config.keep_libtpu_offline()
    if chosen == "tpu" and not chip_count:
        raise DeviceUnavailableError(
            "DEFERFUSE_PLATFORM=tpu, but this machine has no TPU chip. "
            "Unset it to use a GPU or the CPU."
        )
    if chip_count and chosen in (None, "tpu"):
        if not targets.has_libtpu():
            raise DeviceUnavailableError(
                f"This machine has {chip_count} TPU chips, but libtpu is not installed. Install "
                "the `tpu` extra, or set DEFERFUSE_PLATFORM=cpu to run on the CPU on purpose."
            )
        chosen = "tpu"
    if chosen is not None:
        return _open(BACKENDS[chosen])
    if jax_internals.has_nvidia_gpu():
        try:
            return _open(CUDA)
        except DeviceUnavailableError as error:
            logger.warning("deferfuse: a GPU is present but cannot be used. %s", error)
    return _open(CPU)


_opened = cache(_discover)


def backend() -> Backend:
    if (chip := _aim.get()) is None:
        return _opened()[0]
    return CUDA if targets.is_gpu(chip) else TPU


def expected_backend() -> Backend:
    """The one that would be opened, without taking its chip."""
    if _planned_target is not None:
        return backend_of(_planned_target)
    found = TPU if chips.count() else CUDA if jax_internals.has_nvidia_gpu() else CPU
    return BACKENDS[config.platform() or found.name]


def is_aiming() -> bool:
    return _aim.get() is not None


def device() -> Any:
    return _aim.get() or _adopted or _opened()[1]


def adopt(shared: Any) -> None:
    """Use the same chip through another client, which also knows a process group's other chips."""
    global _adopted
    _adopted = shared


@contextlib.contextmanager
def aiming_at(target: str | Any) -> Iterator[None]:
    """On this thread, lower for a chip that is not here: a target's name, or one of its devices.

    Nothing may be recorded, uploaded or launched inside.
    """
    _opened()
    token = _aim.set(targets.devices(target)[0] if isinstance(target, str) else target)
    try:
        yield
    finally:
        _aim.reset(token)


def backend_of(target: str) -> Backend:
    return BACKENDS[targets.TARGETS[target].platform]


def planning_backend() -> Backend:
    """The platform whose limits new plans obey. `deferfuse check` runs a target's plans locally."""
    return _opened()[0] if _planned_target is None else backend_of(_planned_target)


def planned_target() -> str | None:
    return _planned_target


def plan_for(target: str | None) -> None:
    """Plans that were made for another are for the caller to forget."""
    global _planned_target
    _planned_target = target


def total_memory() -> int:
    chip = _aim.get()
    return _local_memory() if chip is None else targets.memory_of(chip)


@cache
def _local_memory() -> int:
    statistics = device().memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory() -> int:
    """What a launch could take now. A TPU's programs share what it sets aside for temporaries."""
    if figures := device().memory_stats():
        return max(0, total_memory() - int(figures["bytes_in_use"]))
    (available,) = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    free, (limit, _) = int(available) * 1024, resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        free = min(free, limit - pages * resource.getpagesize())
    return max(0, min(free, total_memory()))


def describe_target() -> tuple[Any, ...]:
    """All that decides whether an executable built elsewhere may be loaded here."""
    chip = device()
    return (
        backend().name,
        chip.device_kind,
        getattr(chip, "compute_capability", None),
        chip.client.platform_version,
        jax.__version__,
        jaxlib.__version__,
        backend().identity(),
        # A target is always a lone chip.
        *(backend().place(chip) if _aim.get() is None else ()),
    )
