import math

import pytest
import torch

import deferfuse
from deferfuse.backends.tpu.kernels import KERNELS
from tests.ops.layers import assert_compiles_once, assert_layer_matches_cpu, whole_numbers
from tests.support import assert_matches_cpu, declare, with_kernels

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_linear_rounds_once(dtype):
    inputs = whole_numbers(2, 40, 90), whole_numbers(70, 90), whole_numbers(70)
    inputs = [each.to(dtype) for each in inputs]
    assert_layer_matches_cpu(torch.nn.functional.linear, *inputs, rtol=0, atol=0)


@pytest.mark.parametrize("beta", [0, 0.0])
def test_beta_of_zero_hides_nan(beta):
    def program(device):
        addend, matrix = torch.full((3, 3), math.nan).to(device), whole_numbers(3, 3).to(device)
        return (
            torch.addmm(addend, matrix, matrix, beta=beta),
            torch.addbmm(addend, matrix[None], matrix[None], beta=beta, alpha=2),
            torch.addr(addend, matrix[0], matrix[1], beta=beta),
        )

    assert_matches_cpu(program)


def test_alpha_of_zero_hides_nan():
    def program(device):
        addend, matrix = whole_numbers(3, 3).to(device), torch.full((3, 3), math.nan).to(device)
        return (
            torch.addmm(addend, matrix, matrix, alpha=0),
            torch.addmv(addend[0], matrix, matrix[0], alpha=0.0),
        )

    assert_matches_cpu(program)


def test_new_factors_compile_nothing():
    matrix = whole_numbers(3, 3).to("tpu")
    assert_compiles_once(
        lambda factor: torch.addmm(matrix, matrix, matrix, beta=factor, alpha=factor),
        [0.3, 0.4, 1.0, 0.0, 7.5],
    )


def test_integer_products_are_exact():
    def program(device):
        large = torch.randint(-(2**30), 2**30, (4, 4)).to(device)
        small = torch.randint(-128, 128, (32, 32), dtype=torch.int8).to(device)
        return large @ large, small @ small, torch._int_mm(small, small)

    assert_matches_cpu(program)


def test_large_product_of_mixed_dtypes_is_refused():
    matrix = torch.ones(80, 80).to("tpu")
    with pytest.raises(RuntimeError, match="dtype"):
        matrix @ matrix.double()


def test_a_large_padded_product_of_bfloat16_takes_a_transposed_operand():
    """On the CPU platform a product this large goes to a library, which takes only some forms."""

    def program(device):
        left, right = (whole_numbers(250, width).bfloat16().to(device) for width in (512, 1024))
        return left.T @ right

    declare(250, 260)
    assert_matches_cpu(program, rtol=0, atol=0)
    # The exact executable would give the same values, had the padded one failed.
    assert deferfuse.stats().compiles == 1 and "up to 260" in str(deferfuse.explain())


def test_a_tpus_product_of_int64_is_exact():
    left, right = (torch.randint(-(2**28), 2**28, each) for each in ((2, 3, 5), (2, 5, 4)))
    with with_kernels(KERNELS) as used:
        assert_matches_cpu(lambda device: left.to(device) @ right.to(device))
    assert used == ["matrix_product"]
