"""Bounded programs pass the real compilers."""

import pytest
import torch

from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.survey import surveying
from tests.shapes import moving_programs
from tests.shapes.programs import PROGRAMS, run
from tests.support import declare

pytestmark = pytest.mark.usefixtures("fused")
QUICK = ("softmax", "slices")


def assert_padded_programs_compile(survey, target):
    padded = [each.program for each in survey.graphs.values() if each.program.bounds]
    assert {target_reports.judge(target, each).answer.error for each in padded} == {None}


@pytest.mark.parametrize(
    "name",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.long) for each in PROGRAMS],
)
def test_a_padded_program_compiles(name, target):
    with surveying(target) as survey:
        # The first size can only be a guess at what varies.
        for length in (23, 29):
            survey.graphs.clear()
            declare(length, 32)
            results = run(PROGRAMS[name], 3, length, "tpu")
            torch.tpu.synchronize()
    assert results
    assert_padded_programs_compile(survey, target)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "nonzero_of_rows",
        "roll",
        "reflect_pad",
        "topk",
        "antialiased_cubic",
        "area",
        "max_pool",
        "unfold",
        "searchsorted",
    ],
)
def test_a_program_whose_counts_and_positions_move_compiles(name, target):
    with surveying(target) as survey:
        for seed in range(16):
            moving_programs.run(moving_programs.PROGRAMS[name], seed, "tpu")
            if any(each.program.bounds for each in survey.graphs.values()):
                break
    assert_padded_programs_compile(survey, target)
