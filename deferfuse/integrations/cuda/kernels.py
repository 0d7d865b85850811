"""What needs real CUDA gets an error that names its line, and the way out."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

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


def _adapt_triton(module: ModuleType) -> None:
    patches.TRITON_LAUNCH.wrap(lambda *_: _refuse("A Triton kernel"), module)


def install() -> None:
    patches.CUDA_START.wrap(lambda *_: _refuse("The call"))
    when_imported(
        {
            patches.TRITON_LAUNCH.module: _adapt_triton,
            patches.EXTENSIONS.module: lambda module: patches.EXTENSIONS.wrap(_build, module),
        }
    )
