import pytest
import torch

from tests.support import assert_matches_cpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantization_and_its_gradient(fused, dtype):
    def program(device):
        values = (torch.randn(3, 40) * 2).to(device, dtype).requires_grad_()
        scales = torch.tensor([0.1, 0.25, 0.03]).to(device)
        zero_points = torch.tensor([0, 8, 15], dtype=torch.int32).to(device)
        results = [
            torch.fake_quantize_per_tensor_affine(values, 0.1, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(values, scales[1], zero_points[1], 0, 15),
            torch.fake_quantize_per_channel_affine(values, scales, zero_points, 0, 0, 15),
        ]
        return results, [torch.autograd.grad(each.sum(), values) for each in results]

    assert_matches_cpu(program)


def test_a_zero_point_out_of_range_raises(mode):
    values, zero_points = torch.ones(2).to("tpu"), torch.tensor([0, 16], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        torch.fake_quantize_per_channel_affine(
            values, values, zero_points.to("tpu"), 0, 0, 15
        ).cpu()
