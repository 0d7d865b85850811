"""The `defer_and_fuse` context manager. Importing this imports no jax."""

import warnings
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from functools import cache
from typing import Any

from deferfuse.compat.untraced import untraced
from deferfuse.record import native, startup


@untraced
def _find_tape() -> Any:
    """A forked child, such as a DataLoader's worker, cannot launch, and so runs its ops at once."""
    if startup.is_in_bad_fork():
        return None
    return _frontend().idle_tape()


@cache
def _frontend() -> Any:
    with startup.undisturbed():
        startup.start()
        from deferfuse.frontends.block import frontend

    return frontend


@cache
def _scope() -> Any:
    """It keeps its state by thread, in csrc/block.h, so one serves every block."""
    return type("defer_and_fuse", (native.shim.Scope, ContextDecorator), {})(_find_tape)


@cache
def _warn_of_no_shim() -> None:
    warnings.warn(
        f"defer_and_fuse() defers nothing in this process. {native.failure}", stacklevel=4
    )


@contextmanager
def _without_deferring() -> Iterator[None]:
    _warn_of_no_shim()
    yield


@untraced
def defer_and_fuse() -> Any:
    """Defer and fuse the ops of the block, on ordinary CPU tensors as well as `tpu` ones.

    It is also a decorator. CPU tensors hold their values again when the block ends.
    """
    return _without_deferring() if native.shim is None else _scope()
