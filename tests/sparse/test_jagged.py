"""Jagged tensors, and attention over sequences that lie end to end."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close

import deferfuse
from deferfuse.backends.cuda.kernels import TRITON
from tests.support import assert_matches_cpu, with_kernels

pytestmark = pytest.mark.usefixtures("fused")
needs_newer_varlen = pytest.mark.skipif(
    torch.__version__ < (2, 12), reason="torch 2.11's varlen_attn lacks enable_gqa and seqused_k"
)


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *lengths]).cumsum(0, dtype=dtype)


def jagged(values, lengths):
    return torch.nested.nested_tensor_from_jagged(values, offsets_of(lengths).to(values.device))


LAYERS = {
    "linear": lambda x, weight: functional.gelu(functional.linear(x, weight, weight[0])) + x,
    "layer norm": lambda x, weight: functional.layer_norm(x, (8,), weight[0], weight[1]),
    "rms norm": lambda x, weight: functional.rms_norm(x, (8,), weight[0]),
    "softmax": lambda x, weight: (x @ weight).softmax(-1),
    "softmax along a sequence": lambda x, weight: (x @ weight).softmax(1),
    "sum": lambda x, weight: x.sum(1) @ weight,
    "mean": lambda x, weight: x.mean(1) @ weight,
    "max": lambda x, weight: x.max(1).values @ weight,
    "padding": lambda x, weight: x.to_padded_tensor(-1.0) @ weight,
    "broadcast": lambda x, weight: x * weight[:3, None],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name):
    def program(device):
        values, weight = (torch.randn(n, 8).to(device).requires_grad_() for n in (10, 8))
        result = LAYERS[name](jagged(values, [2, 5, 3]), weight)
        result = result.values() if result.is_nested else result
        # PyTorch has no gradient for a reduction along the sequences.
        leaves = [weight] if name in ("sum", "mean", "max") else [values, weight]
        return result, torch.autograd.grad(result.square().sum(), leaves)

    assert_matches_cpu(program, strides=False, rtol=1e-4, atol=1e-4)


def test_ways_to_make_one():
    def program(device):
        rows = [torch.randn(n, 3) for n in (2, 0, 4)]
        made = torch.nested.nested_tensor(rows, layout=torch.jagged, device=device)
        moved = torch.nested.as_nested_tensor(rows, layout=torch.jagged).to(device)
        return (made * 2).unbind(), moved.to_padded_tensor(0.0), (made + 1).cpu().values()

    assert_matches_cpu(program, strides=False)


def one_by_one(query, key, value, of_queries, of_keys, window=(-1, -1)):
    results = []
    for rows, columns in zip(pairwise(of_queries), pairwise(of_keys), strict=True):
        gap = torch.arange(*columns) - torch.arange(*rows)[:, None] + rows[1] - columns[1]
        allowed = ((gap >= -window[0]) | (window[0] < 0)) & ((gap <= window[1]) | (window[1] < 0))
        parts = query[slice(*rows)], key[slice(*columns)], value[slice(*columns)]
        found = functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in parts), allowed, enable_gqa=True
        )
        results.append(found.transpose(0, 1))
    return torch.cat(results)


def assert_varlen_matches(queries, keys, window, key_heads=2):
    def program(device):
        sizes = (sum(queries), 2, 16), (sum(keys), key_heads, 16), (sum(keys), key_heads, 16)
        arrays = [torch.randn(each).to(device).requires_grad_() for each in sizes]
        offsets = [offsets_of(each, torch.int32) for each in (queries, keys)]
        if device == "cpu":
            found = one_by_one(*arrays, *(each.tolist() for each in offsets), window)
        else:
            given = *(each.to(device) for each in offsets), max(queries), max(keys)
            found = varlen_attn(*arrays, *given, window_size=window, enable_gqa=True)
        return found, torch.autograd.grad(found.square().sum(), arrays)

    assert_matches_cpu(program, strides=False, rtol=1e-4, atol=1e-4)


@needs_newer_varlen
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
@pytest.mark.parametrize(
    ("queries", "keys"), [([3, 0, 9], [3, 0, 9]), ([2, 4], [7, 4]), ([700, 5, 400], [700, 5, 400])]
)
def test_varlen_attention(queries, keys, window):
    assert_varlen_matches(queries, keys, window, 1 if queries != keys else 2)


@needs_newer_varlen
def test_varlen_attention_by_the_gpus_kernel():
    with with_kernels(TRITON) as used:
        assert_varlen_matches([150, 6, 100], [150, 6, 100], (-1, 0))
    assert used == ["attend", "attend_backward"]


@needs_newer_varlen
@torch.no_grad()
def test_varlen_attention_to_pages():
    query, key, value = torch.randn(3, 2, 16), *torch.randn(2, 6, 4, 2, 16)
    pages, used = torch.tensor([[4, 1], [2, 0]]).int(), torch.tensor([7, 3]).int()
    offsets = offsets_of([1, 2], torch.int32)
    found = varlen_attn(
        *(each.to("tpu") for each in (query, key, value, offsets)),
        *(None, 2, 7),
        window_size=(-1, 0),
        seqused_k=used.to("tpu"),
        block_table=pages.to("tpu"),
    )
    key, value = (torch.cat([x[4], x[1, :3], x[2, :3]]) for x in (key, value))
    assert_close(found.cpu(), one_by_one(query, key, value, [0, 1, 3], [0, 7, 10], (-1, 0)))


def test_offsets_that_do_not_fit_raise():
    tokens = torch.randn(5, 2, 8).to("tpu")
    for offsets in ([0, 4, 3], [0, 2, 6]):
        given = torch.tensor(offsets, dtype=torch.int32).to("tpu")
        with pytest.raises(RuntimeError, match="offsets"):
            varlen_attn(tokens, tokens, tokens, given, given, 4, 4).cpu()


def attend(x, **options):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    found = functional.scaled_dot_product_attention(heads, heads, heads, **options)
    return found.transpose(1, 2).flatten(-2)


def test_dropout_in_attention_has_the_gradient_of_its_own_draw():
    values = torch.randn(9, 16, dtype=torch.float64).to("tpu").requires_grad_()

    def loss(values):
        torch.manual_seed(0)
        return attend(jagged(values, [4, 5]), dropout_p=0.5).values().square().sum()

    step = torch.randn_like(values) * 1e-6
    (gradient,) = torch.autograd.grad(loss(values), values)
    change = (loss(values + step) - loss(values - step)) / 2
    assert change.item() == pytest.approx((gradient * step).sum().item(), rel=1e-4)
    assert loss(values) != attend(jagged(values, [4, 5])).values().square().sum()


@pytest.mark.smoke
def test_a_model_trains_on_new_lengths_and_stops_compiling():
    def train(device):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 2)]).to(device)
        optimizer, losses, counts = torch.optim.SGD(layers.parameters(), 0.05), [], []
        for _ in range(45):
            lengths = torch.randint(5, 30, (4,)).tolist()
            x = layers[1](layers[0](jagged(torch.randn(sum(lengths), 16).to(device), lengths)))
            loss = layers[2]((x + attend(x)).to_padded_tensor(0.0).sum(1) / 30).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            counts.append(deferfuse.stats().compiles)
        return losses, counts

    losses, counts = train("tpu")
    assert counts[-1] == counts[-15] <= 16 and not deferfuse.stats().fallbacks
    assert losses == pytest.approx(train("cpu")[0], rel=1e-3)
