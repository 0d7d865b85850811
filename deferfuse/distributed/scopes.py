"""Stretches of a program in which collectives may fuse with the compute around them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch

from deferfuse import config
from deferfuse.record import device, modes
from deferfuse.record.modes import EagerMode

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "deferfuse.spmd_safe"


class Scope(NamedTuple):
    is_spmd_safe: bool = False
    is_compiled: bool = False
    is_debug: bool = False


class _ThisThread(threading.local):
    scope = Scope()


this_thread = _ThisThread()


def _cut(mode: EagerMode) -> None:
    if not device.is_active():
        return
    from deferfuse.runtime.launcher import launcher

    with launcher.lock:
        launcher.ledger.latest = None
        launcher.materialize(device.shim, "collective", wait=mode is not EagerMode.DEFER_AND_FUSE)
        if mode is EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING:
            launcher.synchronize()
            if launcher.ledger.latest is not None:
                raise launcher.ledger.latest.at_call()


@contextlib.contextmanager
def _apart(is_spmd_safe: bool, is_compiled: bool) -> Iterator[None]:
    """What comes before and after may differ between ranks, so it gets regions of its own."""
    outer, mode = this_thread.scope, modes.current_mode()
    if outer.is_spmd_safe:
        yield
        return
    is_debug = outer.is_debug or mode is EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING
    _cut(EagerMode.DEFER_AND_FUSE)
    this_thread.scope = Scope(is_spmd_safe, is_compiled, is_debug)
    try:
        with modes.set_eager_mode(EagerMode.DEFER_AND_FUSE):
            yield
    finally:
        this_thread.scope = outer
        _cut(mode)


def spmd_safe(function: Function) -> Function:
    """Promise that every rank runs the same ops on the same shapes in `function`.

    Its collectives then fuse with its compute, in any mode. Debug mode checks the promise.
    """
    if not callable(function):
        raise TypeError(f"spmd_safe decorates a function, not {function!r}.")

    @functools.wraps(
        function, updated=() if isinstance(function, torch.nn.Module) else ["__dict__"]
    )
    def fused(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            with torch.fx.traceback.annotate({_MARK: True}):
                return function(*arguments, **keywords)
        with _apart(is_spmd_safe=True, is_compiled=False):
            return function(*arguments, **keywords)

    return cast(Function, fused)


def _collectives(graph: "torch.fx.GraphModule") -> list[Any]:
    def is_collective(target: Any) -> bool:
        name = str(target)
        return name.startswith(("_c10d_functional", "c10d", "_dtensor")) and "wait_" not in name

    return [node for node in graph.graph.nodes if is_collective(node.target)]


def is_spmd_safe(graph: "torch.fx.GraphModule") -> bool:
    """Whether all the graph's collectives were traced inside `spmd_safe`."""
    marks = [node.meta.get("custom", {}).get(_MARK) for node in _collectives(graph)]
    return bool(marks) and all(marks)


def compiled_graph(is_spmd_safe: bool) -> contextlib.AbstractContextManager[None]:
    """The scope in which to replay a graph that holds collectives."""
    if is_spmd_safe or config.handshake_stage() != "OFF":
        return _apart(is_spmd_safe, is_compiled=True)
    return contextlib.nullcontext()
