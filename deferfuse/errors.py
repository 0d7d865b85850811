"""The project's own exceptions, and the way to the user's line that errors name."""

import os
import sys
import sysconfig
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_is_internal: dict[str, bool] = {}


class ConfigurationError(ValueError):
    """An environment variable has a value that cannot be used."""


class DeviceUnavailableError(RuntimeError):
    """The device cannot start in this process."""


class CompileError(RuntimeError):
    """A region could not be lowered or compiled."""


class RecompileError(RuntimeError):
    """A compile was needed inside `deferfuse.no_recompile()`."""


class FallbackWarning(UserWarning):
    """An op without a lowering ran on the CPU."""


class RecompileWarning(UserWarning):
    """One line keeps causing compiles."""


class CacheWarning(UserWarning):
    """A cache tier cannot be used. The run goes on without it."""


def _belongs_to_runtime(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    internal = _is_internal.get(path)
    if internal is None:
        module = frame.f_globals.get("__name__") or ""
        internal = _is_internal[path] = (
            path.startswith((_PACKAGE, "<frozen", "<eval_with_key>"))
            or module.partition(".")[0] == "torch"
            or ":codegen(" in path  # AOTAutograd's wrappers, which belong to no module
            or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)
        )
    return internal


def user_line() -> str:
    """Return `file.py:line` of the innermost frame outside deferfuse, PyTorch and Python itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _belongs_to_runtime(frame):
        frame = frame.f_back
    if frame is None:
        return "a backward pass"
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
