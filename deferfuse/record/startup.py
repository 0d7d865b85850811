"""What the first use of either door sets up."""

import atexit
import contextlib
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from deferfuse import ops
from deferfuse.backends.pjrt import client
from deferfuse.frontends.device import addresses, optimizer_state
from deferfuse.graph.program import Program
from deferfuse.graph.region import decode_nodes
from deferfuse.liveness.analysis import analyze
from deferfuse.record import context, modes, profiling
from deferfuse.runtime import options
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.tape import Tape


class _Tapes(threading.local):
    def __init__(self) -> None:
        self.block: Tape | None = None  # of this thread's `defer_and_fuse` block


this_thread = _Tapes()
open_tapes: list[Tape] = []


def own_tapes() -> list[Tape]:
    """The device's tape, and that of this thread's block."""
    return [tape for tape in open_tapes if tape is this_thread.block or tape is modes.device.shim]


def _after_optimizer_step(*arguments: Any) -> None:
    """A step's end is the best place for a cut, and is known from the very first step."""
    if not torch.compiler.is_compiling() and modes.device.is_started():
        for tape in own_tapes():
            launcher.materialize(tape, "optimizer step", wait=False)


def _flush() -> None:
    if modes.device.is_started():
        launcher.pool.flush()


def _before_exit() -> None:
    _flush()
    # XLA's threads must not be running a program while the interpreter frees its buffers.
    if modes.device.is_started() and launcher.lock.acquire(timeout=5):
        with contextlib.suppress(Exception):
            launcher.wait_for_device()
        launcher.lock.release()


def start() -> None:
    modes.global_mode()
    launcher.pool.configure()
    client.device()
    ops.load()
    if client.backend().rounds_products:
        context.report_medium_as_default()
    profiling.follow_the_profiler()
    # JAX warns at every fork, such as a DataLoader's. A child that uses the device gets an error.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
    addresses.stand_in()
    register_optimizer_step_pre_hook(optimizer_state.before_step)
    register_optimizer_step_post_hook(_after_optimizer_step)
    atexit.register(_before_exit)
    # Clients of object stores need executors, which close before `atexit` handlers run.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_flush)  # type: ignore[attr-defined]


def pending_programs(tensors: Sequence[torch.Tensor]) -> list[Program]:
    """For each door, the program for its share of `tensors`, or else for all its live values."""
    programs = []
    for tape in own_tapes():
        device_type = "cpu" if tape is this_thread.block else modes.device.NAME
        with torch._C.DisableTorchFunction():
            share = [tensor for tensor in tensors if tensor.device.type == device_type]
            words, count, offsets, values = tape.peek(share)
        if share or not tensors:
            programs.append(analyze(decode_nodes(words, count, known_plans), values, (), offsets))
    return [replace(each, options=options.chosen) for each in programs if each.nodes]
