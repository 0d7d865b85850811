"""TorchTPU's `torch.tpu.ops`, against plain PyTorch. tests/distributed has the collectives."""

import pytest
import torch
from torch.nn import functional
from torch.tpu import ops

import deferfuse
from tests.ops.layers import assert_layer_matches_cpu, whole_numbers
from tests.support import assert_matches_cpu, on_device

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_and_its_gradient(rank):
    window = [3] * rank, [2] * rank, [1] * rank, [1] * rank, True

    def program(device):
        x = whole_numbers(2, *[6] * rank).to(device)
        if x.is_cpu:
            pooled = getattr(functional, f"max_pool{rank}d")(x.requires_grad_(), *window)
            return pooled, *torch.autograd.grad(pooled, x, pooled)
        pooled = getattr(ops, f"max_pool{rank}d")(x, *window)
        return pooled, getattr(ops, f"max_pool{rank}d_backward")(pooled, x, *window)

    assert_matches_cpu(program)


def ragged(rows, matrices, sizes):
    if not rows.is_cpu:
        return ops.ragged_dot(rows, matrices, sizes)
    return torch.cat([*map(torch.mm, rows.split(sizes.tolist()), matrices)])


def barred(first, second):
    return [first * 1, second * 1] if first.is_cpu else ops.optimization_barrier([first, second])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_ragged_product_behind_a_barrier(is_compiled):
    def layer(rows, matrices, sizes):
        return ragged(*barred(rows, matrices.mT), sizes)

    compiled = torch.compile(layer, fullgraph=True) if is_compiled else layer
    inputs = whole_numbers(7, 3), whole_numbers(3, 5, 3), torch.tensor([3, 0, 4]).int()
    assert_layer_matches_cpu(
        lambda *each: (layer if each[0].is_cpu else compiled)(*each), *inputs, strides=False
    )


def test_the_barrier_is_in_the_module_and_keeps_strides():
    [result] = ops.optimization_barrier([on_device(2, 3).T])
    assert result.stride() == (1, 3) and "optimization_barrier" in deferfuse.stablehlo(result)


def test_the_weights_gradient_and_bad_groups():
    rows, slopes, sizes = whole_numbers(5, 3), whole_numbers(5, 2), torch.tensor([2, 3])
    found = ops.ragged_dot_weight_grad(*(each.to("tpu") for each in (rows, slopes, sizes)))
    assert torch.equal(found.cpu(), torch.stack([rows[:2].T @ slopes[:2], rows[2:].T @ slopes[2:]]))
    with pytest.raises(RuntimeError, match="expected sizes"):
        ops.ragged_dot(on_device(5, 3), on_device(2, 4, 2), sizes.to("tpu"))
    with pytest.raises(RuntimeError, match="exceed its rows"):
        ops.ragged_dot(on_device(4, 3), on_device(2, 3, 2), sizes.to("tpu")).cpu()


@pytest.mark.parametrize("window", [None, 20])
def test_splash_attention(window):
    def layer(*tensors):
        if not tensors[0].is_cpu:
            return ops.splash_sdpa(*tensors, local_window_size=window, enable_gqa=True, block_q=256)
        mask = torch.ones(140, 140).tril().triu(-(window or 140)).bool()
        return functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True)

    inputs = (torch.randn(1, heads, 140, 8) for heads in (4, 2, 2))
    assert_layer_matches_cpu(layer, *inputs, strides=False, atol=2e-5, rtol=1e-4)


def test_jagged_padding_comes_and_goes():
    values, offsets = torch.randn(7, 3), torch.tensor([0, 2, 7])
    nested = torch.nested.nested_tensor_from_jagged(values.to("tpu"), offsets.to("tpu"))
    aligned = ops.align_jagged_to_multiple(nested, 4, -1)
    assert torch.equal(aligned.values().cpu(), torch.cat([values, -torch.ones(1, 3)]))
    assert torch.equal(aligned.offsets().cpu(), offsets)
    for count in (None, 7):
        assert torch.equal(ops.strip_jagged_padding(aligned * 2, count).values().cpu(), values * 2)


def test_sparse_gathering_and_the_ops_that_are_refused():
    table, indices = torch.randn(5, 3), torch.tensor([4, 1, 4, 2**31 - 1]).int()
    rows = ops.sparse_gather(torch.tensor([2, 3]), indices.to("tpu"), table.to("tpu"), 2)
    assert torch.equal(rows.cpu(), torch.cat([table[[4, 1, 4]], torch.zeros(1, 3)]))
    found = ops.sparse_gather_backward(torch.ones_like(rows), indices.to("tpu"), table.to("tpu"))
    assert torch.equal(found.cpu(), table + torch.tensor([0, 1, 0, 0, 2])[:, None])
    with pytest.raises(NotImplementedError, match=r"sparse_dense_matmul is .*SparseCores"):
        ops.sparse_dense_matmul()


def every_op():
    x, sizes = on_device(1, 2, 128, 128), torch.tensor([100, 28]).to("tpu")
    window = [2, 2], [2, 2], [0, 0], [1, 1], False
    return (
        ops.max_pool2d_backward(ops.max_pool2d(x, *window), x, *window),
        ops.ragged_dot(*ops.optimization_barrier([x[0, 0], x[0]]), sizes),
        ops.ragged_dot_weight_grad(x[0, 0], x[0, 1], sizes),
        ops.splash_sdpa(x, x, x, local_window_size=9),
        ops.sparse_gather_backward(ops.sparse_gather(sizes, sizes, x[0, 0], 1), sizes, x[0, 0]),
    )


@pytest.mark.long
@pytest.mark.parametrize(("target", "needs"), [("v6e", "libtpu"), ("h100", "gpu_compiler")])
def test_they_compile_for_a_chip(request, target, needs):
    request.getfixturevalue(needs)
    assert deferfuse.compile_for(target, *every_op()).fits


@pytest.mark.long
def test_they_are_lowered_for_a_tpu(lowering_for_a_tpu):
    text = lowering_for_a_tpu(*every_op())
    assert text.count('"chlo.ragged_dot"') == 2 and "@tpu_custom_call" in text
