"""Casts, lazy conjugation and negation, layouts, and dtypes that are only stored."""

import math

import pytest
import torch

import deferfuse
from deferfuse.ops.dtypes import FROM_TORCH
from tests.support import assert_matches_cpu

FLOAT8 = [dtype for dtype in FROM_TORCH if dtype.is_floating_point and dtype.itemsize == 1]
EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize(
    "source", [torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64]
)
def test_casts_to_every_dtype(fused, source):
    def program(device):
        tensor = torch.tensor([0, 0.4, 1, 2.5, 3.5, 100.9]).to(source).to(device)
        return [tensor.to(dtype).view(torch.uint8) for dtype in FROM_TORCH]

    assert_matches_cpu(program)


def test_integers_wrap_when_narrowed(fused):
    def program(device):
        integers = torch.tensor([-1, 300, 2**40 + 7, -(2**31) - 1]).to(device)
        floats = torch.tensor([-1.5, 300.7, -129.0]).to(device)
        dtypes = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
        return [tensor.to(dtype) for tensor in (integers, floats) for dtype in dtypes]

    assert_matches_cpu(program)


def test_a_double_is_rounded_to_narrow_floats_as_on_the_cpu(fused):
    def program(device):
        # Just above a tie, by less than float32 can hold.
        values = torch.tensor([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40], dtype=torch.float64)
        return [values.to(device).to(dtype) for dtype in (torch.bfloat16, torch.float16)]

    assert_matches_cpu(program, **EXACT)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8(fused, dtype):
    def program(device):
        every = torch.arange(256, dtype=torch.uint8).view(dtype).to(device)
        edges = [0.3, -1.7, 0, 1e-3, 240, 250, 448, 470, 6e4, 7e4, -1e9, math.inf, math.nan]
        narrowed = torch.tensor(edges).to(device).to(dtype)
        moved = torch.cat([every.view(16, 16).t().contiguous()[3], every[::7]])
        return every.float(), narrowed.float(), moved.float()

    assert_matches_cpu(program, **EXACT)


def test_conjugate_and_negative_views(fused):
    def program(device):
        base = torch.complex(torch.arange(6.0), torch.arange(6.0) + 1).view(2, 3).to(device)
        conjugate = base.conj()
        before = conjugate * 2j, conjugate.imag + 1, conjugate @ base.T, conjugate.resolve_conj()
        conjugate[0].add_(1j)
        conjugate.imag[1].mul_(3).add_(1)
        conjugate[:, 2].copy_(torch.tensor([1 + 1j, 2 - 5j]))
        base.real[:, 0].zero_()
        return before, base, conjugate.is_conj(), conjugate.imag.is_neg(), conjugate[1, 1].item()

    assert_matches_cpu(program)


def test_channels_last_is_kept(fused):
    def program(device):
        images = torch.randn(2, 8, 20, 20).to(device).to(memory_format=torch.channels_last)
        return images, images * 2, images.half(), torch.zeros_like(images), images[:, :3].clone()

    assert_matches_cpu(program)


def test_empty_tensors(fused):
    def program(device):
        empty, full = torch.ones(0, 3).to(device), torch.ones(2, 3).to(device)
        full[:0].add_(1)
        return empty + full[:1], empty.long(), torch.cat([empty, full]), empty.T @ empty, full

    assert_matches_cpu(program)


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore::deferfuse.errors.FallbackWarning")
def test_a_dtype_without_an_array_type_falls_back(fused):
    def program(device):
        halves = torch.complex(torch.arange(6.0), -torch.arange(6.0)).to(device).chalf()
        halves[::2].copy_(halves[1::2] * 2)
        halves[3:5].copy_(torch.tensor([7j, 8]))
        halves[1::4].copy_(torch.tensor([1j, 2]))
        return halves.conj().cfloat().cpu()

    torch.testing.assert_close(program("tpu"), program("cpu"))
    assert deferfuse.stats().fallbacks
