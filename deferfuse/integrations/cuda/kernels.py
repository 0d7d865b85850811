"""CUDA's own kernels. One that the device lacks gets an error with its line, and the way out."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch.nn.attention import SDPBackend

from deferfuse.compat import patches
from deferfuse.compat.imports import when_imported
from deferfuse.errors import KERNEL_ADVICE, user_line


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} at {user_line()} needs real CUDA, and under `deferfuse run` cuda means the tpu "
        f"device. {KERNEL_ADVICE}. If a library has a setting for plain PyTorch, use that."
    )


def _build(original: Callable[..., Any], name: str, sources: Any, *rest: Any, **more: Any) -> Any:
    paths = [sources] if isinstance(sources, str) else sources
    if any(str(each).endswith(".cu") for each in paths):
        _refuse(f"The extension {name}")
    return original(name, sources, *rest, **more)


def _choose_attention(original: Callable[..., None], backends: Any, *rest: Any) -> None:
    """Any of CUDA's fused kernels stands for the device's, which needs the plain form beside it."""
    chosen = list(backends)
    if any(each != SDPBackend.MATH for each in chosen):
        chosen += [
            each for each in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH) if each not in chosen
        ]
    original(chosen, *rest)


def _adapt_triton(module: ModuleType) -> None:
    patches.TRITON_LAUNCH.wrap(lambda *_: _refuse("A Triton kernel"), module)


def install() -> None:
    patches.CUDA_START.wrap(lambda *_: _refuse("The call"))
    patches.ATTENTION_BACKENDS.wrap(_choose_attention)
    when_imported(
        {
            patches.TRITON_LAUNCH.module: _adapt_triton,
            patches.EXTENSIONS.module: lambda module: patches.EXTENSIONS.wrap(_build, module),
        }
    )
