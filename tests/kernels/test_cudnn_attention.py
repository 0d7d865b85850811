"""cuDNN's attention against the CPU's. It has no interpreter, so these tests need a GPU."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from deferfuse.backends.cuda.kernels import CUDNN
from deferfuse.backends.pjrt import client
from tests.ops.layers import assert_layer_matches_cpu
from tests.support import declare, with_kernels

pytestmark = pytest.mark.usefixtures("fused")


def mask_of(kind, length, dtype):
    allowed = torch.rand(2, 1, length, length) < 0.7
    allowed[..., :3, :130] = False
    allowed[..., -1] = True
    if kind == "least":
        return torch.randn(allowed.shape).to(dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    allowed[..., 1, :] = kind != "empty row"
    return allowed if kind in ("boolean", "empty row") else None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kind", "length", "bound"),
    [
        ("plain", 197, None),
        ("causal", 333, None),
        ("boolean", 200, None),
        ("empty row", 200, None),
        ("least", 200, None),
        ("plain", 150, 1024),
        ("causal", 151, 1024),
        ("boolean", 153, 1024),
    ],
)
def test_cudnn_matches_the_cpu(kind, length, bound, dtype):
    if client.backend() is not client.CUDA:
        pytest.skip("cuDNN runs only on a GPU")
    inputs = [torch.randn(2, heads, length, 64).to(dtype) for heads in (4, 2, 2)]
    mask = mask_of(kind, length, dtype)

    def attend(query, key, value):
        given = None if mask is None else mask.to(query.device)
        return scaled_dot_product_attention(
            query, key, value, given, is_causal=kind == "causal", enable_gqa=True
        )

    if bound:
        declare(length, bound)
    # Both sides round the weights and the scores' gradients before they sum hundreds of them.
    step = torch.finfo(dtype).eps
    with with_kernels(CUDNN) as used:
        assert_layer_matches_cpu(attend, *inputs, strides=False, atol=8 * step, rtol=2 * step)
    assert set(used) == {"attend", "attend_backward"}
