"""The project's own exceptions, and the way to the user's line that errors name."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import FrameType

# The line of an op that no line of Python called.
BACKWARD = "a backward pass"
KERNEL_ADVICE = (
    "Write it with PyTorch's ops, which are fused, or as a Pallas kernel with "
    "torch.tpu.pallas.jax_op"
)

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_is_internal: dict[str, bool] = {}


class ConfigurationError(ValueError):
    """An environment variable has a value that cannot be used."""


class DeviceUnavailableError(RuntimeError):
    """The device cannot start in this process."""


class CompileError(RuntimeError):
    """A region could not be lowered or compiled. `node` is the op at fault, in its program."""

    def __init__(self, message: str, node: int | None = None) -> None:
        super().__init__(message)
        self.node = node


class RecompileError(RuntimeError):
    """A compile was needed inside `deferfuse.no_recompile()`."""


class FallbackWarning(UserWarning):
    """An op without a lowering ran on the CPU."""


class RecompileWarning(UserWarning):
    """One line keeps causing compiles."""


class CacheWarning(UserWarning):
    """A cache tier cannot be used. The run goes on without it."""


def _belongs_to_runtime(frame: FrameType) -> bool:
    path, module = frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
    _is_internal[path] = (
        path.startswith((_PACKAGE, "<frozen", "<eval_with_key>"))
        or module.partition(".")[0] == "torch"
        or ":codegen(" in path  # AOTAutograd's wrappers, which belong to no module
        or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)
    )
    return _is_internal[path]


@cache
def _package_of(path: str) -> str | None:
    """The installed package that a file belongs to."""
    inside = _INSTALLED.match(path)
    return None if inside is None else inside[1].removesuffix(".py")


def is_users(frame: FrameType) -> bool:
    return not _belongs_to_runtime(frame) and _package_of(frame.f_code.co_filename) is None


def is_in_library() -> bool:
    """Whether an installed library, and not the user's own line, has called PyTorch."""
    return user_line().endswith(")")


def describe_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The user's `file.py:line` among these files and lines, innermost first.

    If it called into a library, the library's innermost line follows, with its package.
    """
    library = None
    for path, number in frames:
        if (package := _package_of(path)) is None:
            own = f"{path.rpartition(os.sep)[2]}:{number}"
            return own if library is None else f"{own} ({library[0]}, {library[1]})"
        library = library or (package, f"{path.rpartition(os.sep)[2]}:{number}")
    return library and f"{library[1]} ({library[0]})"


def user_line() -> str:
    """Where the caller was reached from, outside deferfuse, PyTorch and Python itself."""
    # No generator: Ctrl-C is swallowed if it comes while an unfinished one is closed.
    frames: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_internal = _is_internal.get(path := frame.f_code.co_filename)
        if not (_belongs_to_runtime(frame) if is_internal is None else is_internal):
            # Finding a line's number is slow, and only a library's innermost is shown.
            if (is_own := _package_of(path) is None) or not frames:
                frames.append((path, frame.f_lineno))
            if is_own:
                break
        frame = frame.f_back
    return describe_line(frames) or BACKWARD
