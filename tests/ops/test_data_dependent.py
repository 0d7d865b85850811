import math

import pytest
import torch

import deferfuse
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize("threshold", [-9, 0, 3, 9])
def test_masks_that_keep_all_half_a_few_or_none(threshold):
    def program(device):
        grid = torch.randn(70, 90).to(device)
        mask = grid > threshold
        return mask.nonzero(), grid[mask], grid.masked_select(mask)

    assert_matches_cpu(program)


def test_gradients_flow_through_masks():
    def program(device):
        grid, source = (torch.randn(4, 3).to(device).requires_grad_() for _ in range(2))
        rows = torch.tensor([True, False, True, False]).to(device)
        changed = grid.masked_scatter(grid > 0, source)
        changed[rows] = source[:2] * 3
        return torch.autograd.grad(changed[~rows | rows].square().sum(), (grid, source))

    assert_matches_cpu(program)


def test_every_nan_is_unique():
    def program(device):
        values = torch.tensor([2, math.nan, 2, 2, -1, math.inf, math.nan]).to(device)
        return values.unique(return_counts=True), values.unique_consecutive(True, True)

    assert_matches_cpu(program)


def test_unique_slices_are_in_lexicographic_order():
    def program(device):
        columns = torch.randint(2, (5, 40)).to(device)
        return columns.unique(return_inverse=True, return_counts=True, dim=1)

    assert_matches_cpu(program)


def test_counts_and_repeats():
    def program(device):
        counts, weights = torch.tensor([2, 0, 3, 2]).to(device), torch.randn(4).to(device)
        bins = counts.bincount(minlength=6), counts.bincount(weights.half())
        return bins, weights.repeat_interleave(counts), weights.repeat_interleave(counts * 0)

    assert_matches_cpu(program)


def test_a_known_output_size_spares_the_read():
    counts = torch.tensor([2, 0, 1]).to("tpu")
    repeated = counts.repeat_interleave(counts, output_size=3)
    assert deferfuse.stats().launches == 0
    assert repeated.tolist() == [2, 2, 1]


def test_out_tensors_are_resized():
    def program(device):
        grid = torch.randn(3, 4).to(device)
        places, kept = torch.empty(0, dtype=torch.int64, device=device), grid.new_empty(0)
        return torch.nonzero(grid > 0, out=places), torch.masked_select(grid, grid > 0, out=kept)

    assert_matches_cpu(program)


def test_equal_and_asserts_answer_at_the_call():
    values = torch.tensor([1.0, math.nan]).to("tpu")
    assert torch.equal(values[:1], values[:1].long())
    assert not torch.equal(values, values)
    assert not torch.equal(values[:1], values[0])
    torch._assert_async(values[0] > 0)
    with pytest.raises(RuntimeError, match="not negative"):
        torch._assert_async(values[0] < 0, "not negative")
    assert not deferfuse.stats().fallbacks


@pytest.mark.parametrize("spread", [3, 2**40], ids=["counted", "sorted"])
def test_unique_of_many_integers(fused, spread):
    def program(device):
        ids = (torch.randint(-500, 500, (50, 100)) * spread).to(device)
        return ids.unique(return_inverse=True, return_counts=True)

    assert_matches_cpu(program)
