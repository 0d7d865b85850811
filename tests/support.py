"""Ways to run one program on both devices, or in a process of its own."""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from jax.experimental import pallas
from torch.utils._pytree import tree_flatten

import deferfuse
from deferfuse.backends.cuda import triton
from deferfuse.backends.pjrt import client
from deferfuse.compat.torch_internals import unobserved
from deferfuse.frontends.device import transfers
from deferfuse.frontends.device.tape import tape
from deferfuse.frontends.device.threads import own_cuts
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.region import decode
from deferfuse.ops.indexing.joins import forget_lists
from deferfuse.ops.interpreting import Refused, is_interpreted
from deferfuse.record.backward import replays
from deferfuse.record.knowledge import origins
from deferfuse.record.recorder import Recorder
from deferfuse.runtime import scheduler
from deferfuse.runtime.ahead.forecast import Forecast
from deferfuse.runtime.floor import restless
from deferfuse.runtime.floor.habits import Habits
from deferfuse.runtime.floor.places import Way, places
from deferfuse.runtime.floor.restless import Divided
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.runtime import runtime
from deferfuse.shapes.policy import SizePolicy, size_policy

ROOT = Path(__file__).parent.parent


def assert_matches_cpu(program, *, strides=True, **tolerances):
    """`program(device)` gives the CPU's values, dtypes and strides on "tpu", with no fallback."""
    torch.manual_seed(0)
    expected, expected_structure = tree_flatten(program("cpu"))
    torch.manual_seed(0)
    before = deferfuse.stats()
    actual, structure = tree_flatten(program("tpu"))
    assert structure == expected_structure
    for got, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        with reading_from_the_device():
            values = got.detach().cpu()
        torch.testing.assert_close(values, wanted.detach(), equal_nan=True, **tolerances)
        if strides and wanted.numel():
            assert significant_strides(got) == significant_strides(wanted)
    after = deferfuse.stats()
    assert after.fallbacks == before.fallbacks
    assert after.recorded_ops > before.recorded_ops, "the program did not use the device"


def significant_strides(tensor):
    """The stride of an axis of size 1 addresses nothing."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def start_python(code, *arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Wait for a process that must succeed, and return it with its `output` and `errors`."""
    try:
        process.output, process.errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, process.errors
    return process


def run_python(code, *arguments, **variables):
    return finish(start_python(code, *arguments, **variables))


def on_device(*shape):
    """Random values that are ready on the device, with no op recorded."""
    return torch.randn(shape).to("tpu")


def this_line(offset=0):
    """The caller's line, as errors and explanations name it."""
    frame = sys._getframe(1)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno + offset}"


def forget_history():
    """Or what is compiled, and how, would depend on what ran before."""
    size_policy.forget()
    places.forget()
    forget_lists()
    replays._misses = 0
    vars(size_policy).pop("_hints", None)


def declare(size, bound):
    """Pad every axis of this size in the next few new programs, up to `bound` if there is one."""
    hints = iter([{size: size_policy._ladder_for(bound)}] * 4)
    size_policy._hints = lambda seen: SizePolicy._hints(size_policy, seen) | next(hints, {})


def on_device_only(*indices):
    """Integers of which the host knows nothing, since they are made from floats."""
    return torch.tensor(indices, dtype=torch.float64).to("tpu").long()


def compare_with_the_host(tensor, array):
    """What the host has worked out of a storage must hold of the `array` that the device gave."""
    kind = ArrayType(array.shape, array.dtype)
    with unobserved():
        facts = origins._Evaluation().facts_of(tape.source_of(tensor), kind)
    if facts is None or not facts.is_exact or array.dtype.kind not in "biu":
        return
    elements = array.ravel()
    if isinstance(facts.known, np.ndarray):
        np.testing.assert_array_equal(facts.known.ravel(), elements, "the host's elements differ")
    else:
        inside = [(low <= elements) & (elements <= high) for low, high in facts.known.spans]
        assert np.any(inside, 0).all(), f"{elements} are not in the host's {facts.known}"
        assert not facts.known.rises or (np.diff(elements) >= 0).all()


@contextlib.contextmanager
def reading_from_the_device():
    """Or a test of a lowering on integers would compare the CPU with itself. The host's answer is
    checked against the device's instead."""
    from_device = transfers._from_device

    def checked(tensor, reason):
        compare_with_the_host(tensor, array := from_device(tensor, reason))
        return array

    with (
        mock.patch.object(origins, "known_elements", lambda source: None),
        mock.patch.object(transfers, "_from_device", checked),
    ):
        yield


_keys = itertools.count(1)


def interpreting_triton():
    interpreter = SimpleNamespace(**vars(pallas))
    interpreter.pallas_call = partial(pallas.pallas_call, interpret=True)
    return mock.patch.multiple(triton, pl=interpreter, FULL_PRECISION="highest")


@contextlib.contextmanager
def with_kernels(kernels, only=False):
    """Put another backend's kernels before this one's, and give the names of those that were used.

    Off their own platform, Pallas kernels are interpreted.
    """
    used, backend = [], client.backend()

    def watched(kernel):
        def run(*arguments, **keywords):
            used.append(str(kernel.replaces))
            return kernel.run(*arguments, **keywords)

        return replace(kernel, run=run)

    usual = backend.kernels
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(
            backend,
            "kernels",
            lambda build: [*map(watched, kernels), *([] if only else usual(build))],
        )
        if backend is not client.CUDA:
            stack.enter_context(interpreting_triton())
        # Or an executable that was made without them would serve.
        own_key = {"xla_dump_max_hlo_modules": next(_keys)}
        stack.enter_context(torch.tpu.compiler.custom_compiler_options(own_key))
        yield used
        torch.tpu.synchronize()


@contextlib.contextmanager
def interpreting(which="all"):
    """ATen runs "all" ops that it may, or only the "forward" or "backward" ones, which must then
    understand what the lowerings save. Gives the errors of those that it has refused."""

    def is_chosen(plan):
        kind = "backward" if "backward" in plan.name else "forward"
        return which in ("all", kind) and is_interpreted(plan)

    def divided(region, recipes, pool, inbox):
        return Divided(
            Way.RESTLESS, decode(region.fingerprint, known_plans), Habits(), recipes, pool
        )

    refusals = []
    with (
        mock.patch.object(client.CPU, "interprets", True),
        mock.patch.object(restless, "is_interpreted", is_chosen),
        mock.patch.object(scheduler, "whole_or_divided", divided),
        mock.patch.object(Refused, "__init__", lambda error, name: refusals.append(error)),
    ):
        runtime._pool.tier1.shortcuts.clear()
        yield refusals
        with contextlib.suppress(Exception):  # which the test has left
            torch.tpu.synchronize()


def forget_recipes():
    """Plans and recipes keep the estimates that they were made with."""
    torch.tpu.synchronize()
    Recorder.forget_signatures()
    runtime._scheduler.recipes = RecipeCache()
    runtime._pool.tier1.shortcuts.clear()
    own_cuts()._forecast = Forecast()


@contextlib.contextmanager
def overlapping_everything():
    """Tiny regions count as long ones, so that they are launched ahead, from the launch thread."""
    try:
        with mock.patch.object(type(client.planning_backend()), "overlap_seconds", 0):
            forget_recipes()
            yield
    finally:
        with contextlib.suppress(Exception):  # which the test has left
            torch.tpu.synchronize()
        forget_recipes()


@contextlib.contextmanager
def without_guesses_or_replays():
    with (
        mock.patch.object(Forecast, "guess", lambda self: None),
        mock.patch.object(replays, "_walk", lambda *arguments: None),
    ):
        yield
