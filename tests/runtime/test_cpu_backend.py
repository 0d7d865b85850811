"""Large reductions, which XLA's CPU backend gets wrong unless it is told how."""

import pytest
import torch

from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((2**22 + 77,), None), ((300_001, 3), 0), ((70, 3, 40, 40), (0, 2, 3)), ((50_000, 2), None)],
)
def test_a_long_sum_does_not_drift(shape, dims):
    assert_matches_cpu(lambda device: torch.rand(shape).to(device).sum(dims))


def test_a_reduction_keeps_nan_and_narrowing_casts():
    def program(device):
        x = torch.full((25, 4096), 9.7)
        x[0, 5] = torch.nan
        x = x.to(device)
        return x.clamp(-1, 1).sum(1), x.relu().sum(1), x.amax(1), x.bfloat16().float().sum(1)

    assert_matches_cpu(program)
