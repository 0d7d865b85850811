"""The entry points. They are outside the package, since importing that takes the device."""

import importlib.metadata
import os
import warnings


def _is_asked_for() -> bool:
    return bool(os.environ.get("DEFERFUSE_PLATFORM", "").strip())


def _is_wanted() -> bool:
    import torch

    # With two accelerators registered, a backward pass on the other one fails inside PyTorch.
    other = torch.accelerator.current_accelerator(check_available=True)
    return other is None or other.type == "tpu" or _is_asked_for()


def autoload() -> None:
    """What `import torch` calls."""
    try:
        if _is_wanted():
            import deferfuse  # noqa: F401
    except Exception as error:
        warnings.warn(f"deferfuse could not register the tpu device: {error!r}", stacklevel=2)


def _serves(engine: str, entry_points: str) -> bool:
    """An engine's own build for the CPU, and any other plugin, were installed on purpose."""
    has_others = len(importlib.metadata.entry_points(group=entry_points)) > 1
    is_taken = has_others or "cpu" in importlib.metadata.version(engine)
    return _is_asked_for() or (_is_wanted() and not is_taken)


def vllm_platform() -> str | None:
    is_ours = _serves("vllm", "vllm.platform_plugins")
    return "deferfuse.serving.vllm.platform.DevicePlatform" if is_ours else None


def sglang_platform() -> str | None:
    is_ours = _serves("sglang", "sglang.srt.platforms")
    return "deferfuse.serving.sglang.platform.DevicePlatform" if is_ours else None


def sglang_hooks() -> None:
    if sglang_platform() is not None:
        importlib.import_module("deferfuse.serving.sglang.hooks").register()
