import math

import pytest
import torch

from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

NAN, INF = math.nan, math.inf
AWKWARD = [1.0, -NAN, 0.0, -0.0, INF, NAN, -INF, 1.0, -2.5, 0.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_nans_sort_last_and_equal_elements_keep_their_order(dtype):
    def program(device):
        values = torch.tensor(AWKWARD, dtype=dtype).to(device)
        orders = [values.sort(stable=True, descending=each) for each in (False, True)]
        tops = values.topk(3).values, values.topk(9, largest=False).values
        return orders, tops, values.kthvalue(2), values.median(0), values.nanmedian(0)

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_the_extreme_integers_are_ordered(dtype):
    def program(device):
        limits = torch.iinfo(dtype)
        values = torch.tensor([3, limits.max, limits.min, 1, limits.max - 1], dtype=dtype)
        values = values.to(device)
        return values.sort(descending=True), values.topk(2), values.topk(2, largest=False)

    assert_matches_cpu(program)


def test_long_rows_with_many_ties():
    def program(device):
        rows = torch.randint(-50, 50, (5000, 3)).float().to(device)
        return rows.sort(dim=0, stable=True, descending=True), rows.median(0), rows.mode(0).values

    assert_matches_cpu(program)


def test_searches_place_nans_as_the_cpu_does():
    def program(device):
        values = torch.tensor(AWKWARD).to(device)
        ordered, sorter = values.sort()
        many = torch.cat([ordered, torch.arange(2.0, 200.0).to(device)])
        return (
            torch.searchsorted(ordered, values),
            torch.searchsorted(values, values, side="right", sorter=sorter),
            torch.bucketize(values, ordered[:0]),
            torch.isin(values, ordered[2:]),
            torch.isin(values, many[2:], invert=True),
        )

    assert_matches_cpu(program)


def test_histograms_count_elements_that_lie_on_edges():
    def program(device):
        values = torch.arange(-2.0, 50.0).to(device)
        return values.histc(41, 0, 41), values.histc(7), values.histogram(6, range=(0.0, 48.0))

    assert_matches_cpu(program)


def test_histc_counts_integers_although_the_cpu_does_not():
    experts = torch.tensor([0, 3, 3, 1, 7], dtype=torch.int32)
    counts = experts.to("tpu").histc(4, 0, 3)
    torch.testing.assert_close(counts.cpu(), experts.float().histc(4, 0, 3).int())


def many(dtype, narrow):
    """Enough elements for the CPU platform's own forms, with ties, near ties and extremes."""
    if dtype.is_floating_point:
        values = 1 + torch.randint(-300, 300, (3, 900), dtype=dtype) * 2.0**-50
        values[:, :6] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -2.0, 1e300])
        return values
    limits = torch.iinfo(dtype)
    if narrow:
        return torch.randint(-100, 100, (3, 900), dtype=dtype)
    values = torch.randint(limits.min, limits.max, (3, 900), dtype=dtype)
    values[:, :8] = torch.tensor([limits.max - 1, limits.min, limits.max, limits.min + 1] * 2)
    return values


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.float64], ids=str)
def test_sort_and_topk_of_many_elements(fused, dtype):
    for narrow in (False, True):
        host = many(dtype, narrow)
        x = host.to("tpu")
        results = x.sort(stable=True), x.topk(20), x.t().topk(20, 0, largest=False)
        ascending, descending = (host.sort(stable=True, descending=each) for each in (False, True))
        wanted = (
            ascending,
            [each[:, :20] for each in descending],
            [each[:, :20].t() for each in ascending],
        )
        for got, expected in zip(results, wanted, strict=True):
            torch.testing.assert_close(
                list(got), list(expected), rtol=0, atol=0, equal_nan=True, check_device=False
            )
