"""The eager modes, and which one holds on this thread."""

import enum
from contextlib import ContextDecorator
from typing import Any, Self

from deferfuse import config
from deferfuse.compat.thread_settings import ThreadSetting
from deferfuse.record import native

_local = ThreadSetting("deferfuse.mode")


class EagerMode(enum.Enum):
    """When the ops of `tpu` tensors are launched."""

    DEFER_NEVER = 0  # Strict: each op at once, without waiting for it
    DEFER_NEVER_AND_LAUNCH_BLOCKING = 1  # Debug: each op at once, waiting for it and its errors
    DEFER_AND_FUSE = 2  # when a value is needed, or a loop comes round


_global_mode: EagerMode | None = None


def _checked(mode: Any) -> EagerMode:
    if not isinstance(mode, EagerMode):
        known = ", ".join(f"torch.tpu.EagerMode.{each.name}" for each in EagerMode)
        raise TypeError(f"The eager mode must be one of {known}, not {mode!r}.")
    return mode


def _store(mode: EagerMode) -> EagerMode:
    global _global_mode
    _global_mode = mode
    if native.shim is not None:
        native.shim.set_global_mode(mode.value)
    return mode


def global_mode() -> EagerMode:
    if _global_mode is not None:
        return _global_mode
    deferring, blocking = config.defer_and_fuse(), config.launch_blocking()
    if blocking:
        return _store(EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING)
    return _store(EagerMode.DEFER_AND_FUSE if deferring else EagerMode.DEFER_NEVER)


def set_global_mode(mode: EagerMode) -> None:
    _store(_checked(mode))
    _local.set(None)


def current_mode() -> EagerMode:
    local = _local.get()
    return global_mode() if local is None else EagerMode(local)


class set_eager_mode(ContextDecorator):
    """Set this thread's mode, backward passes included.

    Like `torch.set_grad_enabled`, it acts at once, and undoes that at the end of a `with` block.
    """

    def __init__(self, mode: EagerMode) -> None:
        self._mode = _checked(mode)
        self._previous = [_local.get()]
        self._applied = True
        _local.set(mode.value)

    def __enter__(self) -> Self:
        if not self._applied:
            self._previous.append(_local.get())
        self._applied = False
        _local.set(self._mode.value)
        return self

    def __exit__(self, *exception: object) -> None:
        _local.set(self._previous.pop())

    def __call__(self, function: Any) -> Any:
        if self._applied:
            self._applied = False
            self.__exit__()
        return super().__call__(function)

    def _recreate_cm(self) -> "set_eager_mode":
        return set_eager_mode(self._mode)
