"""What cannot be deferred simply runs."""

import io

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import deferfuse
from deferfuse.record import fallbacks
from tests.block.support import assert_same_in_a_block


def control_flow():
    factor = torch.randn(2) * 2

    def body(count, value):
        return count + 1, value * factor + torch.ones(2)

    count, value = torch.while_loop(lambda count, _: count < 4, body, (torch.tensor(0), factor * 0))
    return count, torch.cond(value.sum() > 0, lambda x: x * factor, lambda x: x - factor, (value,))


def flexible_attention():
    query, key, value = torch.randn(3, 1, 2, 16, 16) * 0.5
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 2, 16, 16, device="cpu")
    return flex_attention(query, key, value, lambda score, b, h, q, k: score + (k - q) / 4, mask)


@torch.no_grad()
def traced_and_saved():
    model, (sample, other) = (
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU()),
        torch.randn(2, 1, 2, 5, 5),
    )
    traced = torch.jit.trace(model, sample * 2)
    model[0].weight.data.mul_(2)
    torch.jit.save(traced, stream := io.BytesIO())
    return [
        each(other * 2) for each in [traced] * 4 + [torch.jit.load(io.BytesIO(stream.getvalue()))]
    ]


def sparse_bags():
    table = nn.EmbeddingBag(10, 3, sparse=True)
    table(torch.randint(10, (2, 2))).square().sum().backward()
    return table.weight.grad.to_dense()


def sparse_embeddings():
    tables = []
    for make in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam):
        tables.append(table := nn.Embedding(10, 3, sparse=True))
        optimizer = make(table.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.randint(10, (2, 2))).square().sum().backward()
            optimizer.step()
    return [table.weight for table in tables]


@torch.no_grad()
def encoder_with_padding():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    return encoder(torch.randn(2, 5, 8) * 2, src_key_padding_mask=padding) + 1


def packed_sequences():
    rows, lengths = torch.randn(4, 3, 2) * 2, torch.tensor([1, 3, 2]) + 1
    packed = nn.utils.rnn.pack_padded_sequence(rows, lengths, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(nn.GRU(2, 3)(packed)[0])


def transforms():
    x = torch.randn(3, 4) * 2
    gradients = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
    return gradients, torch.func.jvp(torch.tanh, (x,), (x * 2,))


@torch.inference_mode()
def inference_and_autocast():
    with torch.autocast("cpu"):
        return nn.functional.linear(torch.ones(2, 3).t().reshape(2, 3), torch.eye(3) * 2).float()


def row_of_a_nested_tensor():
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3) * 2])[1] * 2


def tensors_for_betas():
    weight = torch.randn(3, requires_grad=True)
    weight.square().sum().backward()
    torch.optim.Adam([weight], 0.1, (torch.tensor(0.9), torch.tensor(0.99))).step()
    return weight


def quantization_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(1, 2, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)(torch.randn(2, 1, 5, 5) * 2)


def compiled_by_inductor():
    weight = torch.randn(4, 4, requires_grad=True)
    result = torch.compile(lambda x: (x @ weight).sin() + 1)(torch.randn(2, 4) * 2)
    (result * 3).sum().backward()
    return result, weight.grad


def test_an_op_without_a_lowering_runs_and_is_counted():
    x = torch.randn(4)
    with pytest.warns(deferfuse.FallbackWarning, match="quantize"), deferfuse.defer_and_fuse():
        fallbacks.forget_warnings()
        rounded = torch.quantize_per_tensor(x * 2, 0.5, 0, torch.qint8).dequantize() + 1
    torch.testing.assert_close(rounded, (x * 4).round() / 2 + 1)
    assert deferfuse.stats().fallbacks == {"aten::quantize_per_tensor": 1}


@pytest.mark.parametrize(
    "program",
    [
        *(control_flow, flexible_attention, traced_and_saved, sparse_embeddings, sparse_bags),
        *(encoder_with_padding, packed_sequences, transforms, inference_and_autocast),
        *(row_of_a_nested_tensor, tensors_for_betas),
        pytest.param(compiled_by_inductor, marks=pytest.mark.long),
    ],
)
def test_it_gives_the_same_answer_in_a_block(program):
    assert_same_in_a_block(program, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_observers_that_size_themselves_run_in_a_block():
    torch.manual_seed(0)
    expected = quantization_aware()
    torch.manual_seed(0)
    torch.testing.assert_close(deferfuse.defer_and_fuse()(quantization_aware)(), expected)


def test_an_empty_out_tensor_that_is_pending_is_resized():
    def program():
        out = torch.empty(0).mul_(2)
        return torch.add(torch.arange(6.0) * 2, 1, out=out)

    assert_same_in_a_block(program)
