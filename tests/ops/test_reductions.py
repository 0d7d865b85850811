import math

import pytest
import torch

import deferfuse
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("width", [6, 5000])
def test_the_first_nan_and_the_first_of_equals_win(width):
    def program(device):
        rows = torch.randint(3, (4, width)).float()
        rows[0, 2], rows[0, -1], rows[1, -1], rows[2] = NAN, NAN, -NAN, -INF
        rows = rows.to(device)
        extremes = rows.max(), rows.amin(0), rows.aminmax(dim=1), rows.max(1), rows.min(1)
        return extremes, rows.argmax(), rows.argmin(0), rows.norm(INF, 1)

    assert_matches_cpu(program)


def test_running_extrema_keep_the_last_of_equals_and_of_nans():
    def program(device):
        values = torch.tensor([-INF, 1, 1, 0, 0, INF, NAN, 5, NAN]).to(device)
        return values.cummax(0), values.cummin(0), values.logcumsumexp(0)

    assert_matches_cpu(program)


def test_moments_of_equal_elements_are_exact():
    def program(device):
        tenths = torch.full((3, 41), 0.1).to(device)
        return torch.ones(2, 41).to(device).mean(1), tenths.var(1), tenths.std()

    assert_matches_cpu(program, rtol=0, atol=0)


def test_long_sums_keep_their_precision():
    def program(device):
        values = torch.rand(300_000).to(device)
        narrow = values.bfloat16()
        wide = values.sum(), values.mean(), (values + 1000).var(), values.cumsum(0)
        return wide, narrow.sum(), narrow.norm(), narrow.cumsum(0), (values > 0.5).sum()

    assert_matches_cpu(program)


def test_elements_take_the_result_dtype_before_they_are_summed():
    def program(device):
        values = torch.tensor([0.6, 0.7, -0.2, 100.9, 100.9]).to(device)
        sums = [values.sum(dtype=dtype) for dtype in (torch.int8, torch.bool, torch.float64)]
        return sums, values.cumsum(0, dtype=torch.int32), values.prod(dtype=torch.int64)

    assert_matches_cpu(program)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_of_no_elements():
    def program(device):
        empty = torch.ones(2, 3).to(device)[:, :0]
        numbers = empty.sum(1), empty.prod(1), empty.mean(), empty.var(1), empty.logsumexp(1)
        return numbers, empty.norm(), empty.any(), empty.all(1), empty.median(), empty.trace()

    assert_matches_cpu(program)


def test_an_empty_list_of_dims_means_none_to_any_and_all_to_sum():
    def program(device):
        values = torch.tensor([[0, 2], [0, 0]], dtype=torch.uint8).to(device)
        return values.any(dim=()), values.all(dim=()), values.sum(dim=())

    assert_matches_cpu(program)


def test_foreach_reductions():
    def program(device):
        tensors = [torch.randn(3, 4).to(device), torch.randn(()).to(device)]
        norms = [torch._foreach_norm(tensors, order) for order in (1, 2, INF)]
        return norms, torch._foreach_norm(tensors, 2, torch.float64), torch._foreach_max(tensors)

    assert_matches_cpu(program)


def test_numbers_that_change_do_not_recompile():
    values, index = torch.randn(4, 4).to("tpu"), torch.tensor([1, 1]).to("tpu")

    def run(number):
        results = [
            values.var(correction=number),
            values.renorm(2, 0, number),
            values.histc(4, -number, number),
            values.index_add(0, index, values[:2], alpha=number),
            values.index_fill(0, index, number),
            values.scatter(0, index[None], number),
            torch.nn.functional.pad(values, (1, 1), value=number),
            torch.bucketize(number, values[0]),
            torch.embedding_renorm_(values.clone(), index, number, 2),
        ]
        torch.tpu.synchronize()
        return results

    run(1.25)
    compiled = deferfuse.stats().compiles
    run(1.75)
    assert deferfuse.stats().compiles == compiled
