"""Large reductions, which XLA's CPU backend gets wrong unless it is told how."""

import pytest
import torch

from tests.support import assert_matches_cpu, run_python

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


def test_a_steady_loop_does_not_fault_its_large_results_in_again():
    code = """
        import resource, torch, deferfuse
        x, faults = torch.rand(2**22), []
        for _ in range(60):
            with deferfuse.defer_and_fuse():
                y = x * 2 + 1
            del y
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print((faults[-1] - faults[19]) / 40 / (x.nbytes / resource.getpagesize()))
    """
    assert float(run_python(code, DEFERFUSE_PLATFORM="cpu").output) < 0.25
