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
