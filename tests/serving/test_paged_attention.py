"""The op, by each platform's kernels."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from torch.nn import functional

import deferfuse
from deferfuse.backends.cpu.kernels import LIBRARY
from deferfuse.backends.cuda.kernels import FLOAT8, TRITON
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import pallas
from deferfuse.backends.tpu.kernels import KERNELS
from deferfuse.backends.tpu.paged_attention import attend
from deferfuse.numerics.attention.pages import Paged
from deferfuse.ops.dtypes import FROM_TORCH
from deferfuse.ops.serving.paged_attention import PAGED_ATTENTION
from tests.support import with_kernels

PAGE = 16
# For each sequence: its length, and how many of its tokens are new.
MIXED = [(1, 1), (150, 70), (200, 1), (17, 17), (33, 2)]


def paged_call(dtype, features, window=None, soft_cap=None, key_heads=2, stored=None, page=PAGE):
    """The op's arguments, and what it should give."""
    pages = iter(torch.randperm(40).tolist())
    cache = torch.full((40, page, key_heads, 2, features), torch.nan, dtype=dtype)
    table, fresh, expected = torch.zeros(8, 20).int(), [], []
    for row, (length, count) in zip(table, MIXED, strict=False):
        heads = [torch.randn(length, each * key_heads, features) for each in (3, 1, 1)]
        heads = [each.to(stored or dtype).to(dtype) for each in heads]
        row[: -(-length // page)] = torch.tensor([next(pages) for _ in range(0, length, page)])
        old = torch.arange(length - count)
        cache[row[old // page], old % page] = torch.stack(heads[1:], 2)[old]
        fresh.append([each[-count:] for each in heads])
        query, key, value = (
            each.float().repeat_interleave(3 * key_heads // each.shape[1], 1) for each in heads
        )
        scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
        scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
        is_seen = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, value)[-count:].to(dtype))

    def padded(parts):
        return functional.pad(torch.cat(parts), (0, 0, 0, 0, 0, 5))

    lengths, counts = torch.tensor([*MIXED, *[(0, 0)] * 3]).int().T
    layout = table, lengths.contiguous(), functional.pad(counts.cumsum(0), (1, 0)).int()
    tensors = (
        *map(padded, zip(*fresh, strict=True)),
        cache.flatten(2, 3).to(stored or dtype),
        *layout,
    )
    return [*(each.to("tpu") for each in tensors), 0.3, window, soft_cap], padded(expected)


@pytest.fixture(params=["library", "loops", "gpu"])
def lowered_by(request):
    if request.param == "library" and client.backend() is not client.CPU:
        pytest.skip("it is the CPU platform's")
    kernels = {"library": LIBRARY, "loops": [], "gpu": TRITON + FLOAT8}[request.param]
    with with_kernels(kernels, only=True) as used:
        yield
    assert ("attend_to_pages" in used) == bool(kernels)


@pytest.mark.parametrize(
    ("dtype", "features", "window", "soft_cap"),
    [(torch.float32, 64, None, None), (torch.float32, 5, 40, 2.0), (torch.bfloat16, 24, 1, None)],
)
def test_paged_attention_of_prefills_and_decodes(lowered_by, dtype, features, window, soft_cap):
    arguments, expected = paged_call(dtype, features, window, soft_cap)
    torch.testing.assert_close(PAGED_ATTENTION(*arguments).cpu(), expected)
    (_, key, _, cache, table), (length, count) = arguments[:5], MIXED[1]
    assert torch.equal(cache[table[1, length // PAGE], length % PAGE - 1, ::2], key[count])


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cache_of_float8(lowered_by, stored):
    arguments, expected = paged_call(torch.float32, 32, stored=stored)
    torch.testing.assert_close(PAGED_ATTENTION(*arguments).cpu(), expected)


@pytest.mark.parametrize(
    ("features", "key_heads", "window", "soft_cap", "stored"),
    [(64, 3, None, None, None), (256, 1, 40, 2.0, None), (128, 2, None, None, torch.float8_e4m3fn)],
)
def test_the_tpus_kernel_for_other_heads(features, key_heads, window, soft_cap, stored):
    arguments, expected = paged_call(
        torch.float32, features, window, soft_cap, key_heads, stored, 32
    )
    arguments[3] = arguments[3].flatten(2)
    with with_kernels(KERNELS) as used:
        found = PAGED_ATTENTION(*arguments).cpu()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)
    assert "attend_in_strips" in used


def layer_call(backend, tokens, features=128, key_heads=8, stored=torch.bfloat16):
    """By default one layer of Llama-3-8B, with a TPU's sizes."""
    heads = [torch.zeros(tokens, each * key_heads, features).bfloat16() for each in (4, 1, 1)]
    row, count = backend.cached_token(key_heads, features, FROM_TORCH[stored]), min(tokens, 128)
    layout = (torch.zeros(each).int() for each in ((count, 64), count, count + 1))
    tensors = *heads, torch.zeros(8, 128, *row).to(stored), *layout
    return PAGED_ATTENTION(*(each.to("tpu") for each in tensors), 0.1, None, None)


HEADS = [
    (4, 128, 8, torch.bfloat16),
    (2048, 128, 8, torch.bfloat16),
    (4, 64, 3, torch.bfloat16),
    (64, 128, 5, torch.bfloat16),
    (64, 256, 1, torch.bfloat16),
    (4, 128, 12, torch.float8_e4m3fn),
]


@pytest.mark.parametrize("sizes", HEADS)
def test_on_a_tpu_it_is_a_kernel(fused, lowering_for_a_tpu, sizes):
    module = lowering_for_a_tpu(layer_call(client.TPU, *sizes))
    assert "@tpu_custom_call" in module and "dot_general" not in module
    assert ("ragged" in module) == (sizes[1:3] == (128, 8))


@pytest.mark.parametrize("sizes", [(2048, 80, 8, torch.bfloat16), *HEADS[2:]])
def test_on_a_gpu_it_is_one_kernel_and_no_loop(fused, gpu_compiler, sizes):
    hlo = deferfuse.compile_for("h100", layer_call(client.CUDA, *sizes)).hlo
    assert hlo.count('"__gpu$xla.gpu.triton"') == 1 and " while(" not in hlo


@pytest.mark.parametrize("target", ["v4", "v6e"])
@pytest.mark.parametrize("sizes", HEADS[1:])
def test_the_kernels_compile_for_a_chip(fused, libtpu, target, sizes):
    assert "tpu_custom_call" in deferfuse.compile_for(target, layer_call(client.TPU, *sizes)).hlo


@pytest.mark.parametrize(("chip", "mebibytes"), [("TPU v4", 16), ("TPU v6 lite", 128)])
def test_jaxs_kernel_reads_our_layout_within_the_chips_memory(monkeypatch, chip, mebibytes):
    """No interpreter runs the kernel, so its own reference stands in."""

    def reference(*arrays, sm_scale, sliding_window, soft_cap, **tiling):
        assert mebibytes * 2**19 <= tiling["vmem_limit_bytes"] < mebibytes * 2**20
        settings = {"sm_scale": sm_scale, "sliding_window": sliding_window, "soft_cap": soft_cap}
        rows = ragged.ref_ragged_paged_attention(*arrays, **settings)
        return jnp.full_like(arrays[0], jnp.nan).at[: len(rows)].set(rows)

    def call(function, arrays, results):
        with pallas.Scope().entered():
            return function(*arrays)

    arguments, expected = paged_call(torch.float32, 8, 40, 5.0)
    PAGED_ATTENTION(*arguments)
    query, _, _, *rest = (jnp.asarray(each.cpu().numpy()) for each in arguments[:7])
    monkeypatch.setattr(ragged, "ragged_paged_attention", reference)
    monkeypatch.setattr(pallas, "call", call)
    monkeypatch.setattr(pallas, "_STAND_IN", chip)
    found = attend(Paged(query, *rest, 0.3, 40, 5.0, "highest"))
    torch.testing.assert_close(torch.tensor(np.array(found)), expected)
