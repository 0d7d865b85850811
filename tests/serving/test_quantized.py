"""Quantized layers with no engine, against their dequantized weights."""

from types import SimpleNamespace

import pytest
import torch

import deferfuse
from deferfuse.serving import quantized

OUT, IN = 16, 256


def packed(levels, bits):
    parts = (levels + 2 ** (bits - 1)).unflatten(1, (-1, 32 // bits))
    return (parts << torch.arange(0, 32, bits)).sum(2).int()


def assert_multiplies_by(weight, method, rows, expected_rows=None, /, **tensors):
    layer = SimpleNamespace(input_size=IN, logical_widths=[4, OUT - 4])
    vars(layer).update({name: each.to("tpu") for name, each in tensors.items()})
    quantized.prepare(method, layer)
    found = quantized.multiply(method, layer, rows.to("tpu")).cpu()
    expected = (rows if expected_rows is None else expected_rows) @ weight.T
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not deferfuse.stats().fallbacks


@pytest.mark.parametrize(
    ("bits", "group", "has_zeros"), [(8, IN, False), (8, 64, True), (4, 32, True), (4, 16, False)]
)
def test_integers(fused, bits, group, has_zeros):
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (OUT, IN))
    scales, zeros = torch.rand(OUT, IN // group) / 2**bits, levels[:, : IN // group] * has_zeros
    weight = (levels - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    tensors = {"weight_packed": packed(levels, bits), "weight_scale": scales}
    tensors |= {"weight_zero_point": packed(zeros.T, bits).T} if has_zeros else {}
    assert_multiplies_by(
        weight, SimpleNamespace(pack_factor=32 // bits), torch.randn(3, IN), **tensors
    )


def test_float8_with_a_scale_for_each_fused_layer_and_one_for_the_inputs(fused):
    levels, rows = torch.randn(OUT, IN).to(torch.float8_e4m3fn), torch.randn(3, IN) * 99
    weight = levels.float() * torch.tensor([0.5] * 4 + [0.125] * (OUT - 4))[:, None]
    rounded = (rows * 2).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 2
    scales = {"weight_scale": torch.tensor([0.5, 0.125]), "input_scale": torch.tensor([0.25, 0.5])}
    assert_multiplies_by(weight, object(), rows, rounded, weight=levels, **scales)
    scales["weight_scale"].fill_(torch.finfo().min)
    with pytest.raises(ValueError, match="not loaded"):
        assert_multiplies_by(weight, object(), rows, weight=levels, **scales)


@pytest.mark.parametrize(
    ("weights", "others", "refused"),
    [
        ({"actorder": "weight"}, {"sparsity_config": {"format": "dense", "targets": []}}, None),
        ({"actorder": True}, {}, "actorder"),
        ({"actorder": "GROUP"}, {}, "actorder"),
        ({"num_bits": 3}, {}, "int3"),
        ({"type": "float"}, {}, "float4"),
        ({}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(weights, others, refused):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4} | weights}
    try:
        quantized.check_checkpoint(
            "compressed-tensors", {"config_groups": {"": group}} | others, False
        )
    except NotImplementedError as error:
        assert refused and refused in str(error)
    else:
        assert refused is None
