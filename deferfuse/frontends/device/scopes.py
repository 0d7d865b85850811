"""Stretches of a program in which collectives may fuse with the compute around them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch

from deferfuse import config
from deferfuse.compat.untraced import untraced
from deferfuse.frontends.device import identity
from deferfuse.graph.cuts import Reason
from deferfuse.record import modes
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
differences: list[str] = []  # between the ranks' regions, in a scope that Debug mode checks


def _cut(mode: EagerMode, enters_spmd_safe: bool = False) -> None:
    if not identity.is_active():
        return
    from deferfuse.frontends.device.threads import own_cuts

    own_cuts().fuses_collectives = False
    if mode is EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING:
        own_cuts().cut_and_check(Reason.COLLECTIVE)
    else:
        own_cuts().cut(Reason.COLLECTIVE, wait=mode is not EagerMode.DEFER_AND_FUSE)
    own_cuts().fuses_collectives = enters_spmd_safe


@untraced
def _enter(is_spmd_safe: bool, is_compiled: bool) -> Callable[[], None]:
    """Open a scope, and return what closes it."""
    outer, mode = this_thread.scope, modes.current_mode()
    if outer.is_spmd_safe:
        return untraced(lambda: None)
    is_debug = outer.is_debug or mode is EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING
    # What comes before and after may differ between ranks, so it gets regions of its own.
    _cut(EagerMode.DEFER_AND_FUSE, is_spmd_safe)
    this_thread.scope = Scope(is_spmd_safe, is_compiled, is_debug)
    deferring = modes.set_eager_mode(EagerMode.DEFER_AND_FUSE)

    @untraced
    def leave() -> None:
        deferring.__exit__()
        this_thread.scope = outer
        _cut(mode)
        # Raised any sooner, it would come at another place on each rank.
        if differences:
            first, differences[:] = differences[0], []
            raise torch.distributed.DistBackendError(
                f"tpu_dist: this function is not spmd_safe. In one region, {first}. "
                "Move what depends on the rank out of it, printing and uneven shards included."
            )

    return leave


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
        leave = _enter(is_spmd_safe=True, is_compiled=False)
        try:
            return function(*arguments, **keywords)
        finally:
            leave()

    # Dynamo keeps only a few graphs for each code object.
    wrapper: Any = fused
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(function, "__name__", "fused"))
    return cast(Function, wrapper)


def is_spmd_safe(module: "torch.fx.GraphModule") -> bool:
    """Whether all the graph's collectives were traced inside `spmd_safe`."""

    def is_collective(target: Any) -> bool:
        name = str(target)
        return name.startswith(("_c10d_functional", "c10d", "_dtensor")) and "wait_" not in name

    collectives = [node for node in module.graph.nodes if is_collective(node.target)]
    marks = [node.meta.get("custom", {}).get(_MARK) for node in collectives]
    return bool(marks) and all(marks)


@contextlib.contextmanager
def compiled_graph(is_spmd_safe: bool) -> Iterator[None]:
    """The scope in which to run a graph that holds collectives."""
    with contextlib.ExitStack() as scope:
        if is_spmd_safe or config.handshake_stage() != "OFF":
            scope.callback(_enter(is_spmd_safe, is_compiled=True))
        yield
