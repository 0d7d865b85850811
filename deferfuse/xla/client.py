"""Chooses the platform, and describes the device that it supplies."""

import contextlib
import importlib.metadata
import logging
import os
import platform as host
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax._src import hardware_utils, xla_bridge

from deferfuse import config
from deferfuse.errors import DeviceUnavailableError
from deferfuse.xla import chips, slices, targets

logger = logging.getLogger("deferfuse")

_CURES = {
    "tpu": "Check that no other process holds the chip, and that JAX_PLATFORMS includes tpu.",
    "cuda": "It needs an NVIDIA GPU and the `cuda` extra.",
    "cpu": "Check that JAX_PLATFORMS, if it is set, includes cpu.",
}


_aim: ContextVar[Any] = ContextVar("aim", default=None)
_plans_follow_a_tpu = False
_adopted: Any = None


@contextlib.contextmanager
def _starting_backends(platform: str) -> Iterator[None]:
    """JAX starts all its backends at once, and so would load libtpu wherever it is installed."""
    if xla_bridge.backends_are_initialized():
        yield
    elif platform == "tpu":
        with (
            config.overriding(slices.libtpu_variables()),
            chips.loading_libtpu(chips.variables_for_one_chip()),
        ):
            yield
    else:
        if chips.count() and not config.is_set("JAX_PLATFORMS"):
            # Beside a chip JAX insists on it, and would take it or fail for want of it.
            jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
        factories = xla_bridge._backend_factories
        is_asked_for = "tpu" in (jax.config.values["jax_platforms"] or "")
        hidden = {} if is_asked_for or "tpu" not in factories else {"tpu": factories.pop("tpu")}
        try:
            yield
        finally:
            factories.update(hidden)


def _open(platform: str) -> Any:
    with _starting_backends(platform):
        try:
            return jax.local_devices(backend=platform)[0]
        except (RuntimeError, AssertionError) as error:
            holders = chips.describe_holders() if platform == "tpu" else ""
            raise DeviceUnavailableError(
                f"The {platform} platform is not available: {error}\n{holders}{_CURES[platform]} "
                "Set DEFERFUSE_PLATFORM to choose another platform."
            ) from error


def _discover() -> tuple[str, Any]:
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
        return chosen, _open(chosen)
    if hardware_utils.has_visible_nvidia_gpu():
        try:
            return "cuda", _open("cuda")
        except DeviceUnavailableError as error:
            logger.warning("deferfuse: a GPU is present but cannot be used. %s", error)
    return "cpu", _open("cpu")


@cache
def _opened() -> tuple[str, Any]:
    name, opened = _discover()
    if name != "tpu":
        logger.warning("deferfuse: the tpu device runs on the %s platform in this process.", name)
    return name, opened


def platform() -> str:
    """`tpu`, `cuda` or `cpu`."""
    return _opened()[0] if _aim.get() is None else "tpu"


def device() -> Any:
    return _aim.get() or _adopted or _opened()[1]


def adopt(shared: Any) -> None:
    """Use the same chip through another client, which also knows a process group's other chips."""
    global _adopted
    _adopted = shared


@contextlib.contextmanager
def aiming_at(target: str | Any) -> Iterator[None]:
    """On this thread, lower for a TPU that is not here: a target's name, or one of its devices.

    Nothing may be recorded, uploaded or launched inside.
    """
    _opened()
    token = _aim.set(targets.devices(target)[0] if isinstance(target, str) else target)
    try:
        yield
    finally:
        _aim.reset(token)


def planning_platform() -> str:
    """The platform whose limits new plans obey. `deferfuse check` runs a TPU's plans locally."""
    return "tpu" if _plans_follow_a_tpu else _opened()[0]


def plan_for_a_tpu(wanted: bool) -> bool:
    """Return the earlier choice. Plans that were made under it are for the caller to forget."""
    global _plans_follow_a_tpu
    earlier, _plans_follow_a_tpu = _plans_follow_a_tpu, wanted
    return earlier


def total_memory() -> int:
    chip = _aim.get()
    return _local_memory() if chip is None else int(chip.device_memory_bytes_limit)


@cache
def _local_memory() -> int:
    statistics = device().memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cpu_features() -> list[str]:
    """XLA builds for the host's own instruction set, and a missing feature is a crash."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    wanted = ("flags", "Features", "model name", "CPU part")
    return [host.machine(), *(line for line in lines if line.startswith(wanted))]


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_target() -> tuple[Any, ...]:
    """All that decides whether an executable built elsewhere may be loaded here."""
    chip, flags = device(), config.xla_flags()
    return (
        platform(),
        chip.device_kind,
        getattr(chip, "compute_capability", None),
        chip.client.platform_version,
        _cpu_features() if platform() == "cpu" else None,
        jax.__version__,
        jaxlib.__version__,
        _installed_version("libtpu") if platform() == "tpu" else None,
        (chips.with_jax_flag(flags) if platform() == "tpu" else flags).split(),
    )
