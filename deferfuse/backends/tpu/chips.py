"""The TPU chips of this machine, and the one that this process takes."""

import contextlib
import ctypes
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from deferfuse import config
from deferfuse.compat import jax_internals
from deferfuse.errors import ConfigurationError, DeviceUnavailableError

PROCESSES, DEVICE_FILES = Path("/proc"), Path("/dev")

_DEVICE_FILE = re.compile(r"/dev/(?:accel|vfio/)(\d+)")
_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def _file_numbers() -> list[int]:
    """In the order of the chips. Under vfio they are IOMMU groups, which need not start at 0."""
    files = [*DEVICE_FILES.glob("accel[0-9]*")] or [*DEVICE_FILES.glob("vfio/[0-9]*")]
    return sorted(int(each.name.removeprefix("accel")) for each in files)


def count() -> int:
    """A container sees the whole bus, but has the files of only its own chips."""
    on_bus = int(jax_internals.tpu_chips()[0])
    return min(on_bus, len(_file_numbers()) or on_bus)


def without_launch_barrier(flags: str) -> str:
    """libtpu's flags. Importing JAX turns on a barrier that expects every chip of a slice to launch
    the same programs, which ranks need not do. A user's own `=1` is left alone."""
    kept = [each for each in flags.split() if each != f"{_BARRIER}=true"]
    is_chosen = any(each.partition("=")[0] == _BARRIER for each in kept)
    return " ".join(kept if is_chosen else [*kept, f"{_BARRIER}=false"])


@contextlib.contextmanager
def loading_libtpu() -> Iterator[None]:
    """Give libtpu its flags, and take back the signals that it claims as it loads."""
    # Python's own `signal` neither sees what a library installs nor works off the main thread.
    sigaction = ctypes.CDLL(None).sigaction
    saved = {number: ctypes.create_string_buffer(256) for number in (signal.SIGHUP, signal.SIGTERM)}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        with config.overriding({"LIBTPU_INIT_ARGS": without_launch_barrier(config.libtpu_flags())}):
            yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)
        # It leaves timers running, which would kill a process that "restores" this signal.
        if signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGPROF, signal.SIG_IGN)


def holders() -> dict[int, int]:
    """For each chip that is in use, the process that has it open, if we may see that process."""
    found, chips = {}, {number: chip for chip, number in enumerate(_file_numbers())}
    for folder in PROCESSES.glob("[0-9]*"):
        links = []
        with contextlib.suppress(OSError):
            links = list((folder / "fd").iterdir())
        for link in links:
            with contextlib.suppress(OSError):
                if (match := _DEVICE_FILE.fullmatch(os.readlink(link))) and int(match[1]) in chips:
                    found[chips[int(match[1])]] = int(folder.name)
    return {chip: process for chip, process in found.items() if process != os.getpid()}


def describe_holders() -> str:
    return "".join(
        f"Process {process} holds chip {chip}. " for chip, process in sorted(holders().items())
    )


def own_chip() -> int:
    """A launcher's process takes the chip of its local rank. Any other takes one that is free."""
    chips, rank = count(), config.local_rank()
    if rank is not None and rank >= chips:
        raise ConfigurationError(
            f"LOCAL_RANK={rank}, but this machine has {chips} TPU chips, and each process needs "
            f"its own. Start at most {chips} processes on it."
        )
    held = holders()
    for chip in range(chips) if rank is None else [rank]:
        if chip not in held:
            return chip
    wanted = "Every TPU chip" if rank is None else f"TPU chip {rank}"
    raise DeviceUnavailableError(
        f"{wanted} is in use, and a chip serves one process at a time. {describe_holders()}"
        "End that process, or set DEFERFUSE_PLATFORM=cpu."
    )


def variables_for_one_chip() -> dict[str, str | None]:
    """Left alone, libtpu takes every chip, and waits for a slice's other hosts. None unsets."""
    if config.is_set(*config.CHOSEN_CHIPS):
        return {}
    chip = {"TPU_VISIBLE_CHIPS": str(own_chip()), "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    if config.is_a_process_for_each_chip():
        return {**chip}
    bounds = (*config.SLICE_BOUNDS, *config.CHIP_BOUNDS)
    others = ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "CLOUD_TPU_TASK_ID")
    return {**chip, **dict.fromkeys(bounds, "1,1,1"), **dict.fromkeys(others)}
