from functools import partial
from types import SimpleNamespace

import pytest
import torch

from deferfuse.ops import rounding
from deferfuse.record.backward import replays
from deferfuse.runtime.launches import Guess
from deferfuse.runtime.runtime import runtime
from tests.fuzzing import repeats
from tests.fuzzing.running import WAYS, check_program, check_repeats, check_training


def after(change):
    job = repeats.Job("training", ["scalar"], "SGD", torch.float64, 1, False, [(change, False)])
    return partial(check_repeats, job=job)


def walk_with_a_poor_key(*arguments, walk=replays._walk):
    if (found := walk(*arguments)) is None:
        return None
    methods = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    return SimpleNamespace(**methods | {"key": len(found.describe())})


# The check, the seeds that show the fault, and what to replace.
PLANTS = {
    "skipped rounding": (check_program, range(1000, 1010), rounding, "rounded", lambda x, zero: x),
    "no wait for a check": (check_training, [5], runtime, "confirm", lambda *_, **__: None),
    "a guess's numbers unchecked": (
        after("the loss's weight"),
        [0],
        Guess,
        "is_of",
        lambda guess, launch: guess.recipe is launch.recipe,
    ),
    "a replay's key without its numbers": (
        after("a layer's number"),
        [0],
        replays,
        "_walk",
        walk_with_a_poor_key,
    ),
}


@pytest.mark.smoke
@pytest.mark.parametrize("way", ["fused", "block"])
def test_a_random_loop_repeats_and_then_changes(way):
    check_repeats(1, way)


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize("way", WAYS)
def test_a_random_program_matches_the_cpu(seed, way):
    check_program(seed, way)


@pytest.mark.parametrize("way", ["fused", "strict", "block"])
def test_a_random_job_skips_its_bad_batches_as_the_cpu_does(way):
    check_training(5, way)


@pytest.mark.smoke
@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_fault_is_caught(monkeypatch, name):
    check, seeds, *plant = PLANTS[name]
    monkeypatch.setattr(*plant)
    try:
        with pytest.raises((AssertionError, IndexError), match="Seed"):
            for seed in seeds:
                check(seed, "fused")
    finally:
        runtime._pool.forget()
        replays.forget()
