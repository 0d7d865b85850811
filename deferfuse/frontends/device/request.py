"""Where the CPU would supply the device, it is nobody's default until the program asks for it.

Its name must be registered from the start, for `.to("tpu")`. So it is PyTorch's two ways to find
the accelerator that are told of none. Importing this imports no jax.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.compat.imports import when_imported, when_imported_again
from deferfuse.errors import is_users

DEVICE_FILES = Path("/dev")
_TPU_FILES, _GPU_FILES = ("accel[0-9]*", "vfio/[0-9]*"), ("nvidia0", "nvidiactl", "dxg")

# What asking will do. It is empty once the device is the default.
_on_asking: list[Callable[[], object]] = []


def _has_chip() -> bool:
    def has(package: str, patterns: tuple[str, ...]) -> bool:
        found = [file for pattern in patterns for file in DEVICE_FILES.glob(pattern)]
        return bool(found) and importlib.util.find_spec(package) is not None

    return has("libtpu", _TPU_FILES) or has("jax_plugins", _GPU_FILES)


def ask() -> None:
    while _on_asking:
        _on_asking.pop()()


def is_default() -> bool:
    if _on_asking and config.has_own_variable():
        ask()
    return not _on_asking


def when_asked(function: Callable[[], object]) -> None:
    """It is not called if the device is the default already."""
    if _on_asking:
        _on_asking.insert(0, function)


def _hide_from(patch: patches.Patch) -> None:
    original = patch.current()
    answer = original()
    _on_asking.append(partial(patch.replace, lambda _: original))
    patch.replace(lambda _: lambda: original() if is_default() else answer)


def _on_import(importer: FrameType) -> None:
    if not importer.f_globals.get("__name__", "").startswith(("deferfuse.", "_deferfuse")):
        ask()


def _on_mesh(original: Callable[..., None], mesh: Any, *arguments: Any, **keywords: Any) -> None:
    if config.DEVICE_NAME in (*arguments[:1], keywords.get("device_type")):
        ask()
    original(mesh, *arguments, **keywords)


def wait() -> None:
    """For `import torch`, before the device has its name."""
    if config.has_own_variable() or _has_chip():
        return
    _on_asking.append(torch.get_device_module.cache_clear)
    for patch in patches.ACCELERATOR:
        _hide_from(patch)
    _on_asking.append(when_imported_again(sys.modules["deferfuse"], _on_import))
    when_imported({patches.MESH.module: partial(patches.MESH.wrap, _on_mesh)})


def note_use(frame: FrameType) -> None:
    """Of a name in `torch.tpu`. A library only probes, unless it was given a `map_location`."""
    if is_users(frame) or frame.f_globals.get("__name__") == "torch.serialization":
        ask()
