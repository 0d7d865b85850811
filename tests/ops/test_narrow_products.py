"""Products of narrow operands. Where the CPU lacks the op, float32 is the reference."""

import itertools

import pytest
import torch
from torch.nn.functional import ScalingType, scaled_mm
from torch.testing import assert_close

import deferfuse
from tests.support import assert_matches_cpu, on_device, with_kernels

pytestmark = pytest.mark.usefixtures("fused")
aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def assert_gives(function, tensors, expected, **tolerances):
    result = function(*(each.to("tpu") for each in tensors))
    assert_close(result.cpu(), expected, **tolerances)
    assert not deferfuse.stats().fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_out_dtype_keeps_the_sum_unrounded(dtype):
    def products(addend, left, right, **options):
        return torch.stack(
            [
                torch.mm(left[0], right[0], **options),
                torch.bmm(left, right, **options)[1],
                torch.addmm(addend, left[0], right[0], **options, beta=0.5, alpha=2),
                torch.baddbmm(addend.float(), left, right, **options)[1],
                torch.mm(left[1], right[1], **options, out=left.new_empty(0, dtype=torch.float32)),
            ]
        )

    tensors = [torch.randn(each).to(dtype) for each in [(7,), (2, 5, 33), (2, 33, 7)]]
    expected = products(*(each.float() for each in tensors))
    assert_gives(lambda *each: products(*each, out_dtype=torch.float32), tensors, expected)


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 48))])
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3, torch.float32), (E5M2, E4M3, torch.bfloat16)])
def test_float8_with_scales_for_a_tensor_or_a_row(scales, dtypes):
    def program(device):
        left, right = torch.randn(16, 32).to(device, dtypes[0]), torch.randn(48, 32).to(device)
        first, second = (torch.rand(each).to(device) for each in scales)
        right, bias = right.to(dtypes[1]).t(), torch.randn(48).to(device, dtypes[2])
        if device == "cpu" and first.dim() and torch.__version__ < (2, 12):  # it lacks such scales
            return ((left.float() * first) @ (right.float() * second) + bias).to(dtypes[2])
        return torch._scaled_mm(left, right, first, second, bias, out_dtype=dtypes[2])

    assert_matches_cpu(program)


@pytest.mark.parametrize("heights", [(1, 1), (1, 128), (128, 1)])
@pytest.mark.parametrize("by_recipe", [False, True])
@pytest.mark.parametrize("is_plain", [False, True])
def test_float8_with_scales_for_blocks(heights, by_recipe, is_plain):
    def scaled(matrix, scale, height):
        return matrix.double() * scale.repeat_interleave(height, 0).repeat_interleave(128, 1)

    def product(left, right, first, second):
        if not by_recipe:
            return torch._scaled_mm(left, right.t(), first, second.t(), out_dtype=torch.float32)
        given = [
            (scale, ScalingType.BlockWise1x128)
            if height == 1
            else (torch.nn.functional.pad(scale, (0, 1)).t(), ScalingType.BlockWise128x128)
            for scale, height in zip((first, second), heights, strict=True)
        ]
        return scaled_mm(left, right.t(), *given[0], *given[1], output_dtype=torch.float32)

    matrices = [torch.randn(rows, 384).to(E4M3) for rows in (256, 128)]
    scales = [torch.rand(len(each) // n, 3) for each, n in zip(matrices, heights, strict=True)]
    left, right = map(scaled, matrices, scales, heights)
    with with_kernels([], only=is_plain):
        assert_gives(product, matrices + scales, (left @ right.T).float(), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz])
def test_every_value_of_float8_is_multiplied_exactly(dtype):
    values, one = torch.arange(256).byte().view(dtype)[None], torch.ones(1, 1)

    def product(*operands):
        return torch._scaled_mm(*operands, out_dtype=torch.float32)

    tensors = [one.to(dtype), values, one, one]
    assert_gives(product, tensors, values.float(), rtol=0, atol=0, equal_nan=True)


def test_int8_weights():
    def program(device):
        weight = torch.randint(-128, 128, (8, 32), dtype=torch.int8).to(device)
        inputs, scales = torch.randn(3, 32).to(device), torch.rand(8).div(99).to(device)
        narrow = inputs.bfloat16(), weight, scales.bfloat16()
        return torch._weight_int8pack_mm(inputs, weight, scales), torch._weight_int8pack_mm(*narrow)

    assert_matches_cpu(program)


def in_pairs(levels):
    return (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)


@pytest.mark.parametrize(("tiles", "group"), [(2, 32), (4, 256), (8, 64)])
def test_int4_weights(tiles, group):
    def product(inputs, pairs, scales):
        packed = aten._convert_weight_to_int4pack(pairs, tiles)
        return aten._weight_int4pack_mm(inputs, packed, group, scales)

    levels, inputs = torch.randint(16, (24, 512)), torch.randn(5, 512).bfloat16()
    scales = torch.rand(512 // group, 24, 2).bfloat16()
    scale, zero = scales.float().repeat_interleave(group, 0).unbind(2)
    weight = ((levels.T - 8) * scale + zero).bfloat16()
    expected = (inputs.float() @ weight.float()).bfloat16()
    assert_gives(product, [inputs, in_pairs(levels), scales], expected, rtol=1.6e-2, atol=1e-3)


def test_int4_weights_lie_as_in_a_checkpoint_from_cuda():
    """A lane holds its share of two tiles of the tensor cores' m16n8k16 product."""
    levels = torch.randint(16, (16, 128))
    packed = aten._convert_weight_to_int4pack(in_pairs(levels).to("tpu"), 4).cpu()
    for tile, across, lane, run in itertools.product(*map(range, packed.shape)):
        start = 64 * across + 32 * run + 2 * (lane % 4)
        expected = levels[8 * tile + lane // 4, start + torch.tensor([0, 8, 16, 24, 1, 9, 17, 25])]
        assert torch.equal(packed[tile, across, lane, run] >> torch.arange(0, 32, 4) & 15, expected)


@pytest.mark.parametrize("rows", [16, 64, 112])
def test_int4_weights_as_the_cpu_packs_them(rows):
    def program(device):
        levels = torch.randint(16, (rows, 128), dtype=torch.int32).to(device)
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        inputs, scales = torch.randn(3, 128).to(device), torch.rand(2, rows, 2).div(16).to(device)
        return packed, aten._weight_int4pack_mm_for_cpu(inputs, packed, 64, scales)

    assert_matches_cpu(program)


def test_bad_arguments_raise_at_the_call():
    half, one = on_device(16, 32).bfloat16(), on_device()
    eight, packed = half.to(E4M3), torch.zeros(2, 1, 32, 1, dtype=torch.int32, device="tpu")
    calls = {
        "out_dtype must be": lambda: torch.mm(half, half.t(), out_dtype=torch.float64),
        "cannot be multiplied": lambda: torch.mm(half, half, out_dtype=torch.float32),
        "must be the same": lambda: torch.mm(half, half.t().half(), out_dtype=torch.float32),
        "Invalid scaling": lambda: torch._scaled_mm(eight, eight.t(), on_device(3), one),
        "Bias must be size 16": lambda: torch._scaled_mm(eight, eight.t(), one, one, half[0]),
        "Float8": lambda: torch._scaled_mm(half, eight.t(), one, one),
        "qGroupSize": lambda: aten._weight_int4pack_mm(half, packed, 16, half),
        "qScaleAndZeros": lambda: aten._weight_int4pack_mm(half, packed, 32, half),
        "innerKTiles": lambda: aten._convert_weight_to_int4pack(half.byte(), 3),
    }
    for message, call in calls.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


def test_an_op_that_the_cpu_lacks_too_does_not_blame_the_cpu():
    with pytest.raises(
        NotImplementedError, match=r"test_narrow_products.py:\d+ has no kernel"
    ) as e:
        aten.cudnn_affine_grid_generator(on_device(1, 2, 3), 1, 1, 2, 2)
    assert "CPU" not in str(e.value)
