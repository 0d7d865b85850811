import pytest

from deferfuse.ops import rounding
from deferfuse.runtime.runtime import runtime
from tests.fuzzing.running import WAYS, check_program, check_training

# The check, the seeds that show the fault, and what to replace.
PLANTS = {
    "skipped rounding": (check_program, range(1000, 1010), rounding, "rounded", lambda x, zero: x),
    "no wait for a check": (check_training, [5], runtime, "confirm", lambda *_, **__: None),
}


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize("way", WAYS)
def test_a_random_program_matches_the_cpu(seed, way):
    check_program(seed, way)


@pytest.mark.parametrize("way", ["fused", "strict", "block"])
def test_a_random_job_skips_its_bad_batches_as_the_cpu_does(way):
    check_training(5, way)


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
