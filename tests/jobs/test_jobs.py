"""Each job gives the CPU's numbers, and stops compiling. `make jobs` has all their libraries."""

from functools import cache

import pytest

from tests.jobs.catalog import JOBS, assert_same_numbers, late_compiles, run_apart

pytestmark = pytest.mark.long


@cache
def steps_of(name, device):
    for library in JOBS[name].libraries:
        pytest.importorskip(library)
    return run_apart(name, device, 60, seconds=3600)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_follows_the_cpu(name):
    actual = steps_of(name, "tpu")
    assert_same_numbers(name, actual, steps_of(name, "cpu"))
    assert set(actual[-1].fallbacks) <= set(JOBS[name].fallbacks)
    assert actual[-1].compiles > 0, "the job did not use the device"


@pytest.mark.parametrize("name", JOBS)
def test_a_job_stops_compiling(name):
    steps = steps_of(name, "tpu")
    assert late_compiles(steps) == 0
    assert steps[-1].compiles <= JOBS[name].most_compiles
