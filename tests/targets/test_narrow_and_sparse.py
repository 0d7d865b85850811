"""What the chips' compilers make of narrow products, and of sparse and jagged tensors."""

import re

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

import deferfuse

pytestmark = pytest.mark.usefixtures("fused")
aten = torch.ops.aten
FLOAT8, SIDE = torch.float8_e4m3fn, 2048


def held(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype).to("tpu")


def scaled(first, second):
    left, right = held(256, SIDE, dtype=FLOAT8), held(SIDE, SIDE, dtype=FLOAT8)
    scales = (held(*each, dtype=torch.float32) for each in (first, second))
    return torch._scaled_mm(left, right.t(), *scales, out_dtype=torch.bfloat16)


def int4_product(rows):
    weight = held(SIDE // 8, SIDE // 128, 32, 4, dtype=torch.int32)
    return aten._weight_int4pack_mm(held(rows, SIDE), weight, 128, held(SIDE // 128, SIDE, 2))


def attention_gradient():
    tokens, offsets = held(512, 2, 128).requires_grad_(), torch.tensor([0, 9, 512]).int().to("tpu")
    found = varlen_attn(tokens, tokens, tokens, offsets, offsets, 503, 503, window_size=(-1, 0))
    return torch.autograd.grad(found, tokens, found.detach())[0]


def padded_and_back():
    offsets = [torch.tensor([0, 9, 40]).to("tpu")]
    padded = aten._jagged_to_padded_dense_forward(held(40, 8), offsets, [31])
    return aten._padded_dense_to_jagged_forward(padded + 1, offsets, 40)


# Each with a pattern that the H100's HLO must have.
CALLS = {
    "out_dtype": (
        lambda: torch.mm(held(256, SIDE), held(SIDE, SIDE), out_dtype=torch.float32),
        r"f32\[256,2048\].*custom-call.*__cublas",
    ),
    "float8 by tensor": (lambda: scaled((), ()), r"__cublas\$lt\$matmul\$f8"),
    "float8 by row": (lambda: scaled((256, 1), (1, SIDE)), r"__cublas\$lt\$matmul\$f8"),
    "float8 by block": (lambda: scaled((256, 16), (16, 16)), r"__cublas\$lt\$matmul\$f8"),
    "int8": (
        lambda: torch._weight_int8pack_mm(
            held(1, SIDE), held(SIDE, SIDE, dtype=torch.int8), held(SIDE)
        ),
        r"s8\[2048,2048\]\S* parameter",
    ),
    "int4": (lambda: int4_product(1), r"s32\[256,16,32,4\]\S* parameter"),
    "int4 of many rows": (lambda: int4_product(64), r"bf16\[64,2048\].*custom-call.*__cublas"),
    "sparse": (lambda: torch.eye(9).to_sparse_csr().to("tpu") @ held(9, 4).float(), "scatter"),
    "jagged": (padded_and_back, "ENTRY"),
    "varlen": (attention_gradient, r"xla\.gpu\.triton"),
}


@pytest.mark.parametrize("name", CALLS)
def test_for_an_h100(name, gpu_compiler):
    call, pattern = CALLS[name]
    report = deferfuse.compile_for("h100", call())
    assert report.fits and not report.fallbacks and re.search(pattern, report.hlo)
    if name in ("int8", "int4"):
        # A decoding step reads the weight as it lies, and writes no wider copy of it.
        assert report.bytes_moved < SIDE * SIDE * (1.2 if name == "int8" else 0.7)


@pytest.mark.parametrize("name", CALLS)
def test_for_a_tpu(name, libtpu):
    report = deferfuse.compile_for("tpu7x", CALLS[name][0]())
    assert report.fits and not report.fallbacks


@pytest.mark.parametrize("name", [each for each in CALLS if "float8" in each or each == "varlen"])
def test_a_tpu_is_given_float8_products_and_the_attention_kernel(name, lowering_for_a_tpu):
    wanted = "tpu_custom_call" if name == "varlen" else r"dot_general.*xf8E4M3FN>, .*xf8E4M3FN>\)"
    assert re.search(wanted, lowering_for_a_tpu(CALLS[name][0]()))
