import math

import pytest
import torch
from torch import nn

from tests.ops.layers import assert_compiles_once, assert_layer_matches_cpu
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

LAYERS = {
    "batch": lambda: nn.BatchNorm2d(64),
    "frozen batch": lambda: nn.BatchNorm2d(64).eval(),
    "group": lambda: nn.GroupNorm(4, 64),
    "layer": lambda: nn.LayerNorm([64, 5, 5]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_large_channels_last_input(name):
    # Autograd makes the operands of group norm's backward contiguous on any device but the CPU.
    image = torch.randn(3, 64, 5, 5).to(memory_format=torch.channels_last)
    assert_layer_matches_cpu(LAYERS[name](), image, strides=name != "group")


def test_bfloat16_input_with_float32_statistics():
    assert_layer_matches_cpu(nn.BatchNorm1d(3), torch.randn(6, 3).bfloat16())


def test_large_mean_does_not_cancel_the_variance():
    rows = torch.tensor([[-1.0, 1.0, -3.0, 3.0]]) + 4096
    assert_matches_cpu(lambda device: nn.functional.layer_norm(rows.to(device), [4]))


def test_constant_rows_normalize_to_zero():
    assert_matches_cpu(lambda device: nn.functional.layer_norm(torch.ones(2, 41).to(device), [41]))


def test_new_momentum_compiles_nothing():
    batch, mean, variance = (torch.rand(shape).to("tpu") for shape in ((4, 3), 3, 3))
    assert_compiles_once(
        lambda momentum: nn.functional.batch_norm(
            batch, mean, variance, None, None, True, momentum
        ),
        [0.3, 0.25, 0.2, 0.125],
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm(dim):
    length = torch.randn((4, 1) if dim == 0 else (1, 3))
    assert_layer_matches_cpu(
        lambda *pair: torch._weight_norm(*pair, dim), torch.randn(4, 3), length
    )


def test_softmax_of_infinities():
    rows = torch.tensor([[-math.inf] * 2, [-math.inf, 1], [math.inf, 1], [math.nan, -math.inf]])

    def program(device):
        moved = rows.to(device)
        return moved.softmax(1), moved.log_softmax(1), torch.ops.aten._safe_softmax(moved, 1)

    assert_matches_cpu(program)
