"""Ranges, and the other tensors that are made from numbers alone."""

import pytest
import torch

import deferfuse
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


def test_ranges():
    def program(device):
        return [
            torch.arange(-1000, 1000, 0.1, device=device),
            torch.arange(2**60, 2**60 + 7, 3, device=device),
            torch.arange(9, -4, -2, dtype=torch.int8, device=device),
            torch.arange(300, dtype=torch.bfloat16, device=device),
            torch.arange(3, 9, out=torch.empty(6, device=device)),
            torch.arange(5, 5, device=device),
            torch.linspace(0, 41, 42, dtype=torch.int64, device=device),
            torch.linspace(torch.ones((), device=device), 3j, 5, device=device),
            torch.logspace(-30, 30, 50, device=device),
            torch.logspace(4.3, -3, 1, dtype=torch.bfloat16, device=device),
        ]

    assert_matches_cpu(program)


def test_a_range_that_runs_backward_raises():
    with pytest.raises(RuntimeError, match="inconsistent with step sign"):
        torch.arange(7, 3, device="tpu")


def test_a_moving_range_compiles_once():
    torch.arange(10, 12, device="tpu").cpu()
    compiles = deferfuse.stats().compiles
    for start in range(11, 15):
        assert torch.arange(start, start + 2, device="tpu").tolist() == [start, start + 1]
    assert deferfuse.stats().compiles == compiles


def test_triangle_indices():
    def program(device):
        makers = torch.tril_indices, torch.triu_indices
        return [make(4, 6, offset, device=device) for make in makers for offset in (-9, -1, 2)]

    assert_matches_cpu(program)
