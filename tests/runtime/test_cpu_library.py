"""The CPU platform's calls into the host's library, at sizes that leave partial blocks."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from deferfuse.backends.cpu import library
from deferfuse.backends.pjrt import client
from tests.ops.layers import assert_layer_matches_cpu, whole_numbers
from tests.support import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def kernels(fused, monkeypatch):
    """The kernels that have been asked for. Work is shared out as if for six cores."""
    if not client.backend().is_host:
        pytest.skip("only the CPU platform calls the host's library")
    asked, attributes = set(), library.Call._attributes
    monkeypatch.setattr(library.os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.setattr(
        library.Call, "_attributes", lambda call: asked.add(call.kernel) or attributes(call)
    )
    return asked


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_products_either_way_round(kernels, dtype):
    def program(device):
        choices = random.Random(0)

        def matrix(*shape):
            if choices.random() < 0.5:
                return whole_numbers(*shape).to(device, dtype)
            return whole_numbers(*shape[:-2], shape[-1], shape[-2]).to(device, dtype).mT

        for _ in range(24):
            batch = choices.choice([(), (), (3,), (2, 3)])
            sizes = [1, 2, 4, 5, 17, 67] if batch else [1, 3, 5, 16, 65, 259, 771]
            rows, depth, columns = choices.choices(sizes, k=3)
            yield matrix(*batch, rows, depth) @ matrix(*batch, depth, columns)

    assert_matches_cpu(lambda device: list(program(device)), **EXACT)
    assert any(each.startswith("product") for each in kernels)


def test_attention_reads_heads_that_lie_apart(kernels):
    def attend(packed):
        return functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4))

    assert_layer_matches_cpu(attend, torch.randn(3, 70, 3, 5, 24), rtol=1e-4, atol=1e-4)
    assert kernels


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 38, "kernel_size": 7, "padding": 3},
        {"groups": 38, "kernel_size": (3, 5), "stride": (2, 3), "padding": (4, 1), "dilation": 2},
        {"groups": 2, "kernel_size": 3, "stride": 2},
        {"groups": 1, "kernel_size": 4, "stride": 3, "padding": 1},
    ],
    ids=str,
)
def test_convolutions_that_are_shared_out(kernels, options):
    layer = nn.Conv2d(38, 38, **options)
    layer.load_state_dict(
        {name: whole_numbers(*each.shape) for name, each in layer.state_dict().items()}
    )
    assert_layer_matches_cpu(layer, whole_numbers(3, 38, 41, 46), **EXACT)
    assert kernels >= {"outputs", "weights"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_top_k_takes_the_first_of_equal_elements(kernels, dtype):
    rows = torch.randint(200, (131, 1031)).to(dtype)
    if dtype.is_floating_point:
        rows = (rows - 150).index_fill(1, torch.tensor([7, 900]), -torch.nan)
    for largest in (True, False):
        found = rows.to("tpu").topk(20, largest=largest)
        expected = rows.sort(stable=True, descending=largest)
        assert torch.equal(found.indices.cpu(), expected.indices[:, :20])
    assert "top_k" in kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_scatter_add_along_rows(kernels, dtype):
    def program(device):
        totals, terms = (whole_numbers(7, 19, size).to(device, dtype) for size in (301, 1031))
        return totals.scatter_add_(2, torch.randint(301, terms.shape).to(device), terms)

    assert_matches_cpu(program, **EXACT)
    assert "scatter_add" in kernels
    rows = torch.ones(256, 256, dtype=dtype).to("tpu")
    with pytest.raises(RuntimeError, match="outside"):
        rows.scatter_add(1, torch.full(rows.shape, 256.0).to("tpu").long(), rows).cpu()


def test_counting_many_integers(kernels):
    def program(device):
        values = torch.randint(1, 300, (6 * 2**16 + 4,)).to(device)
        return values.bincount(), values.to(torch.uint8).bincount(), values.bincount(values % 3)

    assert_matches_cpu(program, **EXACT)
    assert "scatter_add" in kernels


def test_a_mode_of_the_user_sees_none_of_the_kernels_ops(kernels):
    x = whole_numbers(9, 9).to("tpu")
    x.sort().values.cpu()
    with torch.profiler.profile() as profile, torch.autocast("cpu"):
        x.sort().values.cpu()
    assert "sort" in kernels
    assert [each.count for each in profile.key_averages() if each.key == "aten::sort"] == [1]


def test_the_module_that_is_shown_has_no_library_call():
    x = whole_numbers(9, 9).to("tpu")
    text = deferfuse.stablehlo((x @ x).topk(2).values)
    assert "dot_general" in text and "deferfuse_aten" not in text
