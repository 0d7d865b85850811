"""A failed compile, Ctrl-C and a full device lose nothing that could be kept."""

import os
import signal
import threading

import jax
import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.ops import registry
from deferfuse.runtime.compiling import building
from deferfuse.runtime.launcher import Launcher
from tests.support import on_device, this_line


@torch.library.custom_op("recovery::untraceable", mutates_args=(), device_types="cpu")
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("recovery::refused", mutates_args=(), device_types="cpu")
def refused(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@registry.lowering(torch.ops.recovery.untraceable.default)
def raise_while_tracing(x):
    raise ValueError("a fault in the lowering")


@registry.lowering(torch.ops.recovery.refused.default)
def call_a_kernel_that_is_not_there(x):
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize("op", [untraceable, refused])
def test_a_compile_error_names_the_op_and_spares_the_rest(fused, op):
    state = on_device(5)
    expected = state.cpu() * 2
    state.mul_(2)
    bad, line = op(state) + 1, this_line()
    good = state + 1
    with pytest.raises(deferfuse.CompileError, match=rf"(untraceable|refused) at {line}"):
        good.cpu()
    torch.testing.assert_close(good.cpu(), expected + 1)
    torch.testing.assert_close(state.cpu(), expected)
    later, fine = bad * 2, good * 2
    torch.testing.assert_close(fine.cpu(), (expected + 1) * 2)
    with pytest.raises(deferfuse.CompileError, match=line):
        later.cpu()


def test_while_nothing_compiles_everything_stays_pending(fused, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("the compiler is out of order")

    x = on_device(11)
    y = x.sin() * 3
    with monkeypatch.context() as patch:
        patch.setattr(Executable, "compile", broken)
        for _ in range(3):
            with pytest.raises(deferfuse.CompileError, match="out of order"):
                y.cpu()
    torch.testing.assert_close(y.cpu(), x.cpu().sin() * 3)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_during_a_compile_loses_nothing(fused, ctrl_c, monkeypatch):
    build, interrupted = building.build, threading.Event()

    def slow_build(program):
        os.kill(os.getpid(), signal.SIGINT)
        interrupted.wait(30)
        return build(program)

    monkeypatch.setattr(building, "build", slow_build)
    x = on_device(13)
    expected = x.cpu().cos() + 1
    x.cos_().add_(1)
    with pytest.raises(KeyboardInterrupt):
        x.cpu()
    interrupted.set()
    torch.testing.assert_close(x.cpu(), expected)
    assert deferfuse.stats().compiles == 1


def test_ctrl_c_just_after_a_launch_does_not_repeat_it(fused, ctrl_c, monkeypatch):
    x = torch.zeros(4).to("tpu")
    x.add_(1).add_(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Launcher, "_follow", lambda *_: signal.raise_signal(signal.SIGINT))
        x.cpu()
    assert x.tolist() == [2.0] * 4
    assert deferfuse.stats().launches == 1


def test_running_out_of_memory_leaves_the_device_working(mode):
    x = on_device(3)
    expected = x.cpu() + 1
    x.add_(1)
    with pytest.raises(torch.OutOfMemoryError):
        huge = torch.ones(2**21, 2**21, device="tpu")
        huge[0, 0].item()
    torch.testing.assert_close(x.cpu(), expected)
    torch.testing.assert_close((x * 2).cpu(), expected * 2)
