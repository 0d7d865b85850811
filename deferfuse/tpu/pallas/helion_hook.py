"""Puts deferfuse's launcher into Helion when that is imported. It imports neither Helion nor jax.

Helion has no setting for its launcher, and its own one needs private modules of TorchTPU.
"""

import importlib.util
import sys
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from deferfuse.record import device

# The code that Helion generates takes its launcher from here.
_MODULE = "helion.runtime"


def _replace_launcher(runtime: Any) -> None:
    original = getattr(runtime, "default_pallas_launcher", None)
    if original is None:
        return

    @wraps(original)
    def launcher(kernel: Any, grid: Any, *arguments: Any, **options: Any) -> Any:
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        if not any(each.device.type == device.NAME for each in tensors):
            return original(kernel, grid, *arguments, **options)
        from deferfuse.tpu.pallas.helion_launcher import launch

        return launch(kernel, grid, arguments, options)

    runtime.default_pallas_launcher = launcher


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        found: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if found is not None:
            execute = found.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                _replace_launcher(module)

            found.loader.exec_module = execute_and_replace
        return found


def install() -> None:
    if _MODULE in sys.modules:
        _replace_launcher(sys.modules[_MODULE])
    elif "helion" in sys.modules or importlib.util.find_spec("helion") is not None:
        sys.meta_path.insert(0, _Finder())
