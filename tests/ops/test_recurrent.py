import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import deferfuse
from tests.ops.layers import assert_layer_matches_cpu
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2, batch_first=True),
    "gru": lambda: nn.GRU(3, 4),
    "tanh": lambda: nn.RNN(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    assert_layer_matches_cpu(LAYERS[name](), torch.randn(3, 2, 3), strides=False)


@pytest.mark.parametrize(("cell", "bias"), [(nn.LSTMCell, False), (nn.GRUCell, True)])
def test_cell(cell, bias):
    assert_layer_matches_cpu(cell(3, 4, bias), torch.randn(2, 3))


class Packed(nn.LSTM):
    def forward(self, padded):
        outputs, state = super().forward(rnn.pack_padded_sequence(padded, [2, 4, 1], False, False))
        return rnn.pad_packed_sequence(outputs)[0], state


def test_packed_sequences_in_both_directions():
    assert_layer_matches_cpu(Packed(3, 2, bias=False, bidirectional=True), torch.randn(4, 3, 3))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("features", [(), (2, 3)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_packing_and_padding(batch_first, features, is_sorted):
    def program(device):
        padded = torch.randn(4, 4, *features).to(device).requires_grad_()
        packed = rnn.pack_padded_sequence(padded, [3, 2, 2, 1], batch_first, is_sorted)
        again, lengths = rnn.pad_packed_sequence(packed, batch_first, -1.5, total_length=5)
        (again * torch.randn(again.shape).to(device)).sum().backward()
        return packed.data, packed.batch_sizes.tolist(), again, lengths.tolist(), padded.grad

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((3, 2, 1), [1, 2], "sorted in decreasing order"),
        ((3, 2, 1), [2, 0], "greater than 0"),
        ((3, 2, 1), [2], "equal to batch_size"),
        ((3, 2, 0), [2, 1], "empty tensors"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_packing_refuses_bad_lengths(shape, lengths, message, device):
    with pytest.raises(RuntimeError, match=message):
        rnn.pack_padded_sequence(torch.ones(shape).to(device), lengths)


def test_lengths_must_be_on_the_host():
    rows, lengths = torch.ones(2, 1).to("tpu"), torch.tensor([2]).to("tpu")
    with pytest.raises(RuntimeError, match="1D CPU int64"):
        rnn.pack_padded_sequence(rows, lengths)
    with pytest.raises(RuntimeError, match="1D CPU int64"):
        torch.ops.aten._pad_packed_sequence(rows, lengths, False, 0, 1)


def test_batches_of_other_lengths_do_not_compile_for_ever():
    def program(device):
        layer, sums = nn.GRU(2, 3).to(device), []
        for _ in range(12):
            lengths = torch.randint(9, 14, (6,))
            padded = torch.randn(int(lengths.max()), 6, 2).to(device)
            outputs = layer(rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False))[0]
            rnn.pad_packed_sequence(outputs)[0].square().sum().backward()
            sums.append(layer.weight_hh_l0.grad.cpu())
            layer.zero_grad()
        return sums

    assert_matches_cpu(program, rtol=1e-4, atol=1e-4)
    # The forward and the backward pass are each compiled for two sizes and for a bound.
    assert deferfuse.stats().compiles <= 6


def test_double_backward():
    def program(device):
        layer = nn.GRU(2, 2).to(device)
        steps = torch.randn(3, 1, 2).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(layer(steps)[0].square().sum(), steps, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [steps, *layer.parameters()])

    assert_matches_cpu(program)


def test_functional_gradient():
    def program(device):
        layer = nn.GRU(2, 2).to(device)
        return torch.func.grad(lambda steps: layer(steps)[0].sum())(torch.randn(1, 1, 2).to(device))

    assert_matches_cpu(program)


@torch.inference_mode()
def test_recorded_ops_do_not_grow_with_the_sequence():
    layer, counts = nn.LSTM(2, 2).to("tpu"), []
    for length in (2, 200):
        deferfuse.reset_stats()
        layer(torch.ones(length, 1, 2).to("tpu"))
        counts.append(deferfuse.stats().recorded_ops)
    assert counts[0] == counts[1]
