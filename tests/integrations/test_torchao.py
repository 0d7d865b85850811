"""torchao's quantized inference and float8 training, unchanged."""

import pytest
import torch
from torch import nn

import deferfuse
from tests.support import assert_matches_cpu

quantization = pytest.importorskip("torchao.quantization")
float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.usefixtures("fused")


def network():
    return nn.Sequential(nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 64)).bfloat16()


@torch.no_grad()
def test_int8_weights():
    def program(device):
        quantization.quantize_(model := network().to(device), quantization.Int8WeightOnlyConfig())
        return model(torch.randn(3, 1024).to(device, torch.bfloat16)), model[0].weight.qdata

    assert_matches_cpu(program, rtol=1.6e-2, atol=2e-3)


@torch.no_grad()
def test_int4_weights():
    # Each group spans the sixteen levels, so quantizing loses nothing.
    layer, inputs = network()[0], torch.randn(3, 1024).bfloat16()
    layer.weight.copy_((torch.rand(128, 8, 128).argsort().flatten(1) % 16 - 5) / 64)
    expected = layer(inputs)
    quantization.quantize_(layer.to("tpu"), quantization.Int4WeightOnlyConfig())
    torch.testing.assert_close(layer(inputs.to("tpu")).cpu(), expected, rtol=1.6e-2, atol=2e-2)
    assert layer.weight.qdata.nbytes == 128 * 1024 // 2 and not deferfuse.stats().fallbacks


@pytest.mark.smoke
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_float8_training(recipe):
    def program(device):
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        model = float8.convert_to_float8_training(network().to(device), config=config)
        optimizer, losses = torch.optim.SGD(model.parameters(), 1), []
        inputs = torch.randn(32, 1024).to(device, torch.bfloat16)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(inputs).float().square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    assert_matches_cpu(program, rtol=1e-2, atol=0)
