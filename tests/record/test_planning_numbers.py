"""Python numbers and 0-dim CPU tensors: promotion, overflow, and values that are never stale."""

import itertools
import math

import pytest
import torch

import deferfuse
from tests.support import assert_matches_cpu

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
)
NUMBERS = (True, 3, -1, 300, 2**40 + 1, 2**63 - 1, 2**63, 0.1, 1e39, -math.inf, math.nan, 1 + 2j)
CALLS = {
    "add": torch.add,
    "equal": torch.eq,
    "fill": lambda tensor, number: tensor.clone().fill_(number),
    "multiply_in_place": lambda tensor, number: tensor.clone().mul_(number),
    "where": lambda tensor, number: torch.where(tensor == 1, tensor, number),
}


def outcomes(call, cases):
    def program(device):
        results = {}
        for dtype, number in cases:
            tensor = torch.tensor([0, 1, 3, 44]).to(dtype).to(device)
            try:
                results[dtype, repr(number)] = call(tensor, number)
            except (RuntimeError, TypeError, OverflowError) as error:
                results[dtype, repr(number)] = type(error).__name__
        return results

    return program


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_number_with_every_dtype(fused, name):
    # Infinity gets a NaN imaginary part from the CPU's `alpha`, and complex32 falls back.
    left_out = (torch.complex64, 1e39), (torch.complex64, -math.inf), (torch.float16, 1 + 2j)
    left_out += ((torch.bfloat16, 1 + 2j),) * hasattr(torch, "bcomplex32")
    cases = [each for each in itertools.product(DTYPES, NUMBERS) if each not in left_out]
    assert_matches_cpu(outcomes(CALLS[name], cases))


def test_zero_dim_cpu_tensors_promote_as_on_the_cpu(fused):
    numbers = [torch.tensor(3).to(dtype) for dtype in DTYPES]
    dtypes = (torch.bool, torch.uint8, torch.bfloat16, torch.float32)
    cases = list(itertools.product(dtypes, numbers))
    assert_matches_cpu(outcomes(lambda x, number: (x * number, number * x[2]), cases))


def test_the_default_dtype_decides_a_float_result(fused):
    def program(device):
        integers = torch.tensor([1, 2**30 + 1]).to(device)
        single = integers * 0.1
        torch.set_default_dtype(torch.float64)
        try:
            return single, integers * 0.1, integers / 3
        finally:
            torch.set_default_dtype(torch.float32)

    assert_matches_cpu(program)


def test_the_largest_unsigned_numbers_are_kept(fused):
    def program(device):
        return [
            torch.full((2,), number, dtype=dtype, device=device)
            for dtype, number in ((torch.uint64, 2**64 - 1), (torch.uint32, 2**32 - 1))
        ]

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x.add(x, alpha=number),
        lambda x, number: x * torch.tensor(number),
        lambda x, number: x * complex(number, -number),
        lambda x, number: torch._foreach_mul([x, x + 1], [number, number + 1]),
        lambda x, number: torch._foreach_add([x, x + 1], [x, x], alpha=number),
        lambda x, number: x.masked_fill(x > 1, torch.tensor(number)),
    ],
)
def test_a_changed_number_gives_its_own_result_without_a_compile(fused, call):
    compiles = []
    for number in (4.25, 5.5, 6.75):
        assert_matches_cpu(lambda device, n=number: call(torch.arange(4.0).to(device), n))
        compiles.append(deferfuse.stats().compiles)
    assert len(set(compiles)) == 1


def test_foreach_elements_keep_their_own_dtypes_and_layouts(fused):
    def program(device):
        tensors = [
            torch.arange(6).to(device),
            torch.arange(6000.0).reshape(60, 100).to(device).t(),
            torch.ones(0, 3).to(device),
            torch.tensor(2.0, dtype=torch.bfloat16).to(device),
        ]
        torch._foreach_add_(tensors, [1, 0.5, 2, 3])
        return tensors, torch._foreach_mul(tensors, 0.5), torch._foreach_sqrt(tensors)

    assert_matches_cpu(program)


def test_a_foreach_op_sees_its_own_earlier_write(fused):
    def program(device):
        tensor = torch.arange(4.0).to(device)
        torch._foreach_add_([tensor, tensor, tensor[1:]], 1.5)
        return tensor

    assert_matches_cpu(program)
