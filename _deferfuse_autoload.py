"""The entry points. They are outside the package, since importing that takes the device."""

import dis
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WITHOUT_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"

is_loading = False  # the package is being imported by torch, and not by the program


def _names_platform() -> bool:
    return bool(os.environ.get("DEFERFUSE_PLATFORM", "").strip())


def _is_wanted() -> bool:
    import torch

    # With two accelerators registered, a backward pass on the other one fails inside PyTorch.
    # The usual check would start CUDA's driver, which a forked child then could not use.
    is_added = _WITHOUT_DRIVER not in os.environ
    os.environ.setdefault(_WITHOUT_DRIVER, "1")
    try:
        other = torch.accelerator.current_accelerator(check_available=True)
    finally:
        if is_added:
            del os.environ[_WITHOUT_DRIVER]
    variables = (name for name, value in os.environ.items() if value.strip())
    is_asked_for = _names_platform() or any(each.startswith("TORCH_TPU_") for each in variables)
    return other is None or other.type == "tpu" or is_asked_for


class _OnRequest:
    """Registers the device when a program uses `torch.tpu`, or imports it."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._original = torch, torch.__getattr__
        torch.__getattr__ = self._attribute
        sys.meta_path.append(self)

    def _attribute(self, name: str) -> Any:
        caller = sys._getframe(1)
        # Libraries probe with `hasattr` and `getattr`, as torch itself does. That asks for nothing.
        if name == "tpu" and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "LOAD_ATTR":
            importlib.import_module("deferfuse")
            if name in vars(self._torch):
                return self._torch.tpu
        return self._original(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "torch.tpu" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual one will do, since registering the device replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("deferfuse")


def autoload() -> None:
    """What `import torch` calls."""
    global is_loading
    try:
        if _is_wanted():
            is_loading = True
            import deferfuse  # noqa: F401
        else:
            _OnRequest(sys.modules["torch"])
    except Exception as error:
        warnings.warn(f"deferfuse could not register the tpu device: {error!r}", stacklevel=2)
    finally:
        is_loading = False


def _serves(engine: str, entry_points: str) -> bool:
    """An engine's own build for the CPU, and any other plugin, were installed on purpose."""
    has_others = len(importlib.metadata.entry_points(group=entry_points)) > 1
    is_taken = has_others or "cpu" in importlib.metadata.version(engine)
    if _names_platform() or is_taken or not _is_wanted():
        return _names_platform()
    return bool(importlib.import_module("deferfuse.frontends.device.request").is_default())


def vllm_platform() -> str | None:
    is_ours = _serves("vllm", "vllm.platform_plugins")
    return "deferfuse.serving.vllm.platform.DevicePlatform" if is_ours else None


def sglang_platform() -> str | None:
    is_ours = _serves("sglang", "sglang.srt.platforms")
    return "deferfuse.serving.sglang.platform.DevicePlatform" if is_ours else None


def sglang_hooks() -> None:
    if sglang_platform() is not None:
        importlib.import_module("deferfuse.serving.sglang.hooks").register()
