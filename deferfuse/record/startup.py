"""What the first use of the device or of a block sets up. Importing this imports no jax."""

import atexit
import ctypes
import functools
import gc
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from deferfuse import config, spans
from deferfuse.compat import patches, torch_internals
from deferfuse.compat.untraced import untraced
from deferfuse.errors import DeviceUnavailableError, is_in_library
from deferfuse.record import context, modes, native, shim

_TO_FUSE = " It launches each op by itself. Set TORCH_TPU_DEFER_AND_FUSE=1 to fuse them."
# Python 3.12 freezes some hundreds of objects itself. What the program has frozen must stay so.
_FROZEN_BY_PYTHON = 1000

lock = threading.RLock()
_started_in: int | None = None  # the process that started XLA


def is_started() -> bool:
    return _started_in == os.getpid()


def is_in_bad_fork() -> bool:
    return _started_in not in (None, os.getpid())


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a first use. Signals wait until after it, since an import of JAX that Ctrl-C has stopped
    cannot be repeated. So does collecting garbage, which would take a third of its time."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in signal.valid_signals() if is_main}
    handlers = {number: each for number, each in handlers.items() if callable(each)}
    held: dict[int, Any] = {}  # the frame that each signal came in
    with ExitStack() as restoring:
        restoring.callback(lambda: [*map(signal.raise_signal, held)])
        for number, handler in handlers.items():
            restoring.callback(signal.signal, number, handler)
            signal.signal(number, held.__setitem__)
        restoring.enter_context(lock)
        restoring.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield


@untraced
def start() -> None:
    """Open the platform and load the lowerings."""
    global _started_in
    if is_in_bad_fork():
        raise DeviceUnavailableError(
            "The tpu device cannot be used in a forked child of a process that has used it. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )
    if _started_in is not None:
        return
    with undisturbed():
        if _started_in is None:
            shim.check_torch_version()
            # Importing JAX draws from NumPy's global generator.
            state = np.random.get_state(legacy=False)
            try:
                _open()
            finally:
                np.random.set_state(state)
            _hook_into_python()
            _started_in = os.getpid()
            # This makes JAX's many objects old, or they would soon set off a full collection.
            if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                gc.freeze()
                gc.unfreeze()


def _open() -> None:
    from deferfuse import ops
    from deferfuse.backends.pjrt import client
    from deferfuse.compat import xla_denormals
    from deferfuse.record import call, route
    from deferfuse.runtime.runtime import runtime

    modes.global_mode()
    config.fast_path()
    if native.shim is not None:
        xla_denormals.keep(native.shim)
    client.device()
    _announce(client.backend().name, client.backend() is client.TPU)
    ops.load()
    if client.backend().rounds_products:
        context.report_medium_as_default()
    if native.shim is not None:
        client.backend().take_kernels(native.shim)
        native.shim.start(route, call.LANDMARKS)
        native.guard(patches.READERS, native.READS)
        native.guard(patches.WRITERS, native.WRITES)
    runtime.start(on_failure=_forget_origins)


def _announce(platform: str, is_expected: bool) -> None:
    is_strict = modes.current_mode() is modes.EagerMode.DEFER_NEVER
    advice = _TO_FUSE if is_strict and is_in_library() else ""
    if advice or not is_expected:
        text = "deferfuse: the tpu device runs on the %s platform in this process.%s"
        logging.getLogger("deferfuse").warning(text, platform, advice)


def _forget_origins(position: int) -> None:
    if native.shim is not None:
        native.shim.forget_origins(position)


def _hook_into_python() -> None:
    from deferfuse.backends.pjrt import client
    from deferfuse.compat import jax_internals
    from deferfuse.record.frontend import own_frontends
    from deferfuse.runtime import launch_spans
    from deferfuse.runtime.runtime import runtime

    def after_optimizer_step(*arguments: Any) -> None:
        """A step's end is the best place for a cut, and is known from the very first step."""
        if not torch.compiler.is_compiling() and is_started():
            for frontend in own_frontends():
                frontend.cuts.end_step()

    def follow_profiler(original: Callable[[bool], None], enable: bool) -> None:
        original(enable)
        if enable and is_started():
            runtime.catch_up()  # or earlier compiles would launch their regions from unseen threads
        launch_spans.reasons.clear()
        spans.enabled = enable
        if native.shim is not None:
            native.shim.set_profiling(enable)

    def publish() -> None:
        if is_started():
            runtime.publish_compiles()

    def stop() -> None:
        publish()
        if is_started():
            runtime.stop()

    def abandon() -> None:
        """A forked child lacks XLA's threads, without which XLA cannot be torn down at exit."""
        atexit.unregister(patches.JAX_EXIT.current())
        clients = client.device().client, jax_internals.open_clients()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((runtime, clients)))
        # Nor can a chip's libraries. Once Python has ended, leave before their destructors run.
        libc.on_exit(exit_now, None)

    libc = ctypes.CDLL(None)
    exit_now = libc["_exit"]
    os.register_at_fork(after_in_child=abandon)
    register_optimizer_step_post_hook(after_optimizer_step)
    patches.BACKWARD.replace(_around_backward)
    patches.PROFILER.wrap(follow_profiler)
    follow_profiler(lambda _: None, torch_internals.is_profiling())
    patches.PRINTING.wrap(_format_on_the_host)
    # JAX warns at every fork, such as a DataLoader's. A child that uses the device gets an error.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
    atexit.register(stop)
    # Clients of object stores need executors.
    torch_internals.before_threads_end(publish)


def _around_backward(run_engine: Callable[..., Any]) -> Callable[..., Any]:
    from deferfuse.record.backward import replays
    from deferfuse.record.frontend import own_frontends

    # If the process's first backward pass came before the device's first use.
    lacks_thread = native.shim.lacks_autograd_thread if native.shim is not None else bool

    @functools.wraps(run_engine)
    @untraced
    def run(roots: Any, gradients: Any, keeps_graph: bool, *rest: Any, **keywords: Any) -> Any:
        if lacks_thread() and torch.autograd.is_multithreading_enabled():
            with torch.autograd.set_multithreading_enabled(False):
                return run(roots, gradients, keeps_graph, *rest, **keywords)
        own = own_frontends() if is_started() else []
        is_outermost = not torch_internals.is_in_backward()
        for frontend in own:
            (frontend.cuts.begin_backward if is_outermost else frontend.cuts.wait_for_checks)()
        engine = functools.partial(run_engine, roots, gradients, keeps_graph, *rest, **keywords)
        # The rest are `create_graph` and `inputs`.
        if keywords.get("accumulate_grad") and rest and not any(rest):
            replays.run([each.tape for each in own], roots, gradients, keeps_graph, engine)
            results = None
        else:
            results = engine()
        for frontend in own:
            frontend.cuts.wait_for_checks()
        # While a graph is kept, a cut would make a buffer of each activation that it has saved.
        is_last = keywords.get("accumulate_grad") and not keeps_graph
        for frontend in own if is_last and is_outermost else ():
            frontend.cuts.end_backward()
        return results

    return run


def _format_on_the_host(original: Callable[..., str], tensor: torch.Tensor, indent: int) -> str:
    """As PyTorch does for its own lazy devices."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_ours = is_plain and tensor.device.type == config.DEVICE_NAME
    with torch_internals.outside_the_block():
        return original(tensor.cpu() if is_ours else tensor, indent)
