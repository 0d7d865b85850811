"""Runs one random program or training job on the CPU and in one way of ours, and compares them."""

import contextlib
import random
import warnings
from functools import partial
from unittest import mock

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import deferfuse
from deferfuse.runtime.runtime import runtime
from tests.fuzzing import programs, repeats, trainings
from tests.support import (
    forget_history,
    forget_recipes,
    overlapping_everything,
    without_guesses_or_replays,
)

WAYS = {
    "fused": torch.tpu.EagerMode.DEFER_AND_FUSE,
    "strict": torch.tpu.EagerMode.DEFER_NEVER,
    "debug": torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING,
    "block": None,
}


def _run(program, seed, device, scope):
    """For each step: its results, or None if it raised, and the state after it."""
    names = {"torch": torch, "F": functional}
    exec(program.source, names)
    torch.manual_seed(seed)
    generator, history = random.Random(seed), []
    state = [
        torch.randn(programs.ROWS, programs.WIDTH, dtype=program.dtype).to(device) for _ in "01"
    ]
    for turn, size in enumerate(program.sizes):
        batch = programs.batch(generator, size, program.dtype)
        if turn == program.bad_step:
            batch[2][-1] = programs.ROWS
        try:
            with scope():
                results = names["step"](*(each.to(device) for each in batch), *state, turn)
                torch.tpu.synchronize()
        except IndexError:
            results = None
        history.append(
            tree_map_only(torch.Tensor, lambda each: each.cpu().clone(), (results, state))
        )
    return history


def _assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _compare(actual, expected):
    for (got, state), (wanted, wanted_state) in zip(actual, expected, strict=True):
        assert (got is None) == (wanted is None), "only one of the two raised"
        _assert_equal(state, wanted_state)
        if wanted is not None:
            _assert_equal(got[0], wanted[0])
            torch.testing.assert_close(got[1], wanted[1], equal_nan=True)
            for value, *differences in got[2]:
                _assert_equal(differences, [value - value.amax(), value - value.flip(0)])


def _both(run, way):
    """What `run(device, scope)` gives in this way, and on the CPU."""
    forget_history()
    fallbacks, mode = deferfuse.stats().fallbacks, WAYS[way]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", deferfuse.RecompileWarning)
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        expected = run("cpu", contextlib.nullcontext)
        if mode is None:
            actual = run("cpu", deferfuse.defer_and_fuse)
        else:
            with torch.tpu.set_eager_mode(mode):
                actual = run("tpu", contextlib.nullcontext)
    assert deferfuse.stats().fallbacks == fallbacks
    return actual, expected


@contextlib.contextmanager
def _naming(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


def check_program(seed, way):
    program = programs.write(seed)
    with _naming(f"Seed {seed}, {way}, {program[1:]}:\n{program.source}"):
        _compare(*_both(partial(_run, program, seed), way))


def check_training(seed, way):
    job = trainings.draw(seed)
    with _naming(f"Seed {seed}, {way}, {job}"):
        results = _both(partial(trainings.train, job, seed), way)
        # Rounding adds up over the steps. A step too many or too few moves a weight by 0.01.
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, equal_nan=True)


def _afresh(job, seed, device, scope):
    """So that two runs cut, pad and compile alike."""
    forget_history()
    forget_recipes()
    if job.is_padded:
        runtime._pool.forget()
    # Or so many changes would soon have the step run in pieces, and nothing would be guessed.
    with contextlib.nullcontext() if job.is_padded else deferfuse.exact_shapes():
        return repeats.run(job, seed, device, scope)


@contextlib.contextmanager
def _guessing_in_time():
    """So short a step may reach its cut before the launch thread has started its guess."""
    queue, launch_ahead = runtime._queue, runtime.launch_ahead

    def at_once(*arguments):
        with mock.patch.object(queue, "wake") as wake:
            freed = launch_ahead(*arguments)
        for call in wake.call_args_list:
            queue._launch_queued(*call.args or [None])
        return freed

    with mock.patch.object(runtime, "launch_ahead", at_once):
        yield


def check_repeats(seed, way, job=None):
    """Only DeferAndFuse and a block guess or replay."""
    job = job or repeats.draw(seed)
    if way not in ("fused", "block"):
        return

    def run(device, scope):
        results = _afresh(job, seed, device, scope)
        if scope is not contextlib.nullcontext or device != "cpu":
            with without_guesses_or_replays():
                _assert_equal(results, _afresh(job, seed, device, scope))
        return results

    is_split = way == "fused" and seed % 7 != 6
    with (
        _naming(f"Seed {seed}, {way}, {job}"),
        overlapping_everything() if is_split else contextlib.nullcontext(),
        _guessing_in_time() if seed % 3 != 2 else contextlib.nullcontext(),
    ):
        results = _both(run, way)
        if job.follows_the_cpu:
            torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6, equal_nan=True)


KINDS = {"programs": check_program, "training": check_training, "repeats": check_repeats}
