"""Elementwise ops at the values that OpInfo's samples leave out."""

import math
from functools import partial

import pytest
import torch
from torch import special
from torch.nn import functional

import deferfuse
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

EXACT = {"rtol": 0, "atol": 0}
SIZES = [0.0, 1e-4, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 9.7, 80.0, math.inf]
EDGES = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan])
truncating_divide = partial(torch.div, rounding_mode="trunc")
DIVISIONS = [torch.floor_divide, truncating_divide, torch.remainder, torch.fmod]


def pairs(values, device):
    return torch.cartesian_prod(values, values).to(device).unbind(1)


def call_each(namespace, names, *arguments):
    return {name: getattr(namespace, name)(*arguments) for name in names.split()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unary_ops_at_edge_values(dtype):
    def program(device):
        values = EDGES.to(device, dtype)
        plain = """sign signbit floor ceil trunc round frac reciprocal sqrt rsqrt exp2 expm1 log2
            log1p tanh asin acosh sinc erfinv lgamma digamma logit nan_to_num angle isinf frexp"""
        activations = "relu silu softplus mish hardswish elu logsigmoid softshrink hardshrink"
        return call_each(torch, plain, values), call_each(functional, activations, values)

    assert_matches_cpu(program)


def test_binary_ops_at_edge_values():
    names = """div floor_divide remainder fmod pow maximum fmin copysign atan2 hypot logaddexp xlogy
        heaviside nextafter ge ne logical_xor"""
    assert_matches_cpu(lambda device: call_each(torch, names, *pairs(EDGES, device)))


def test_zeros_keep_their_sign():
    def program(device):
        values = torch.tensor([0.0, -0.0, 0.3, -0.3]).to(device)
        results = call_each(torch, "neg abs ceil trunc round relu", values)
        return [each.signbit() for each in (*results.values(), values // -5, values.fmod(0.3))]

    assert_matches_cpu(program)


def test_a_mask_does_not_hide_nan():
    def program(device):
        values = EDGES.to(device)
        return values * (values < 0), values * (values < 0).float()

    assert_matches_cpu(program)


def test_edge_values_survive_fusion_into_a_large_sum():
    def program(device):
        rows = EDGES[:, None].repeat(1, 2048).to(device)
        activations = call_each(functional, "relu hardtanh hardsigmoid logsigmoid silu", rows)
        others = call_each(torch, "exp log tanh erf sigmoid rsqrt", rows)
        results = *activations.values(), *others.values(), rows.minimum(rows.flip(0))
        return [each.mean(1) for each in results]

    assert_matches_cpu(program, rtol=1e-5, atol=1e-5)


def test_division_by_one_number_is_a_true_division():
    def program(device):
        values = torch.arange(1.0, 401.0).to(device)
        rows = values.view(20, 20)
        return values / 41, truncating_divide(values, 41), rows / rows[:, :1], values // 0.1

    assert_matches_cpu(program, **EXACT)


def test_powers_of_the_base_are_exact():
    def program(device):
        exponents = torch.arange(-100.0, 100.0).to(device)
        tens = torch.tensor([10.0**power for power in range(10)]).to(device)
        whole = exponents.int()
        return exponents.exp2().log2(), tens.log10(), torch.ldexp(exponents, whole), 2**exponents

    assert_matches_cpu(program, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_integers_are_exact_and_wrap(dtype):
    most = torch.iinfo(dtype).max
    values = torch.tensor([1, -1, 2, -3, 7, 64, most, most - 2, -most], dtype=dtype)

    def program(device):
        left, right = pairs(values, device)
        others = call_each(torch, "mul pow gcd bitwise_left_shift bitwise_right_shift", left, right)
        return [divide(left, right) for divide in DIVISIONS], others

    assert_matches_cpu(program)


@pytest.mark.parametrize("divide", DIVISIONS)
def test_integer_division_by_zero_raises(divide, mode):
    values = torch.tensor([3, 0]).to("tpu")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(values, values).cpu()
    assert values.tolist() == [3, 0]


def test_a_plain_exponent_promotes_like_any_other():
    def program(device):
        large, flags = torch.tensor([2**40, 3]).to(device), torch.tensor([True, False]).to(device)
        return large**2.0, large**2, large**-1.0, large**0.5, large**0, flags**2, flags**2.5

    assert_matches_cpu(program)


def test_special_functions_across_their_branches():
    names = """erfcx log_ndtr i0 i1 bessel_j0 bessel_j1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k1 bessel_y0 bessel_y1 airy_ai"""

    def program(device):
        values = torch.linspace(-12, 12, 97).to(device)
        return call_each(special, names, values)

    assert_matches_cpu(program)


def test_incomplete_gamma_of_a_large_shape():
    def program(device):
        shapes = torch.tensor([[150.0], [250.0], [1e4], [1e20]], dtype=torch.float64)
        points = shapes * torch.tensor([0.4, 0.9, 0.995, 1.0, 1.02, 1.6])
        return call_each(torch, "igamma igammac", shapes.to(device), points.to(device))

    assert_matches_cpu(program)


def test_changing_numbers_compile_nothing():
    def step(values, number):
        moved = values.add(values, alpha=number).addcmul(values, values, value=number) / number
        bounded = moved.lerp(values, number).clamp(max=number).masked_fill(values > number, number)
        return functional.leaky_relu(bounded.abs() ** number % number - 0.1, number).cpu()

    on_cpu = torch.linspace(0.1, 2, 7)
    values = on_cpu.to("tpu")
    step(values, 0.3)
    compiles = deferfuse.stats().compiles
    for number in (0.4, 0.7, 1.7):
        torch.testing.assert_close(step(values, number), step(on_cpu, number))
    assert deferfuse.stats().compiles == compiles


@pytest.mark.cpu_platform("a chip may have no denormal numbers")
@pytest.mark.parametrize("count", [1, 2**17])
def test_denormal_numbers_are_kept(count):
    def program(device):
        logits = torch.tensor([0.0, 95.0]).repeat(count, 1).to(device)
        tiny = logits.clamp(min=1e-40)
        constant = functional.layer_norm(torch.ones_like(logits), (2,), eps=1e-44)
        return logits.softmax(1).log(), tiny.log(), tiny.rsqrt(), tiny * 1e30, tiny > 0, constant

    assert_matches_cpu(program, rtol=1e-5, atol=0)


def test_complex_powers_of_zero_and_of_huge_numbers():
    def program(device):
        bases = torch.tensor([0, 0, 1e30 + 1e30j], dtype=torch.complex64).to(device)
        return bases ** torch.tensor([2, 1 + 1j, 0.5], dtype=torch.complex64).to(device)

    assert_matches_cpu(program, rtol=1e-5, atol=0)
