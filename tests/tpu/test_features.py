"""Parts of PyTorch that ask more of a device than its ops."""

import io
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.support import assert_matches_cpu

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

TABLES = {
    "rows": lambda: nn.Embedding(10, 3, padding_idx=2, sparse=True),
    "means": lambda: nn.EmbeddingBag(10, 3, sparse=True),
    "sums": lambda: nn.EmbeddingBag(10, 3, mode="sum", sparse=True),
}
SPARSE_OPTIMIZERS = {
    "SGD": lambda each: torch.optim.SGD(each, 0.1, momentum=0.5),
    "Adagrad": lambda each: torch.optim.Adagrad(each, 0.1),
    "SparseAdam": lambda each: torch.optim.SparseAdam(each, 0.1),
}


@pytest.mark.parametrize(
    "layer", [lambda: nn.Conv2d(2, 3, 3), lambda: nn.ConvTranspose2d(2, 3, 3, stride=2)]
)
def test_a_trace_follows_new_inputs_also_once_saved(fused, layer):
    def program(device):
        model = nn.Sequential(layer(), nn.BatchNorm2d(3), nn.ReLU()).to(device).eval()
        sample, other = (torch.randn(2, 2, 5, 5).to(device) for _ in range(2))
        with torch.no_grad():
            model(sample)
            traced, file = torch.jit.trace(model, sample), io.BytesIO()
            torch.jit.save(traced, file)
            file.seek(0)
            return traced(other), torch.jit.load(file, map_location="cpu")(other.cpu())

    assert_matches_cpu(program)


def test_a_lazy_module_is_moved_and_cast_before_its_first_call(fused):
    def program(device):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).to(device).double()
        rows = torch.randn(5, 3, dtype=torch.float64).to(device)
        model(rows)
        for parameter in model.parameters():
            parameter.data.copy_(torch.linspace(-1, 1, parameter.numel()).view_as(parameter))
        return model(rows)

    assert_matches_cpu(program)


def test_tensors_and_modules_are_sent_to_another_process_as_copies(fused):
    model, x = nn.Linear(3, 2).to("tpu"), torch.arange(6.0).view(2, 3).to("tpu") * 2
    sent = model, x, x[1], x.bfloat16(), x[:0].clone(), torch.ones(2)
    its_model, *received = ForkingPickler.loads(ForkingPickler.dumps(sent))
    torch.testing.assert_close(received, sent[1:])
    torch.testing.assert_close(its_model(x), model(x))
    received[0].zero_()
    assert received[1].tolist() == [0, 0, 0] and x[1].tolist() == [6, 8, 10]


@pytest.mark.smoke
@pytest.mark.parametrize(("table", "optimizer"), zip(TABLES, SPARSE_OPTIMIZERS, strict=True))
def test_a_sparse_table_trains(fused, table, optimizer):
    def program(device):
        model = TABLES[table]().to(device)
        stepper = SPARSE_OPTIMIZERS[optimizer](model.parameters())
        for _ in range(3):
            stepper.zero_grad()
            for _ in range(2):
                model(torch.randint(10, (2, 3)).to(device)).square().sum().backward()
            stepper.step()
        gradient = model.weight.grad
        return model.weight, gradient.is_sparse, gradient.to_dense(), gradient.cpu().to_dense()

    assert_matches_cpu(program)


def test_a_sparse_tensor_moves_both_ways():
    sparse = torch.eye(3).to_sparse()
    torch.testing.assert_close((2 * sparse.to("tpu") / 4).cpu(), sparse / 2)


def test_quantization_aware_training(fused):
    from torch.ao import quantization

    def program(device):
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(4):
            model.apply(
                quantization.disable_observer if step == 2 else quantization.enable_observer
            )
            optimizer.zero_grad()
            model(torch.randn(5, 3).to(device)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_matches_cpu(program)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (-128, 127), (0, 127), (-127, 127)])
def test_an_observer_chooses_the_cpus_grid(fused, levels, symmetric):
    def program(device):
        rows = torch.randn(8, 9) * torch.tensor([1, 1, 1, 0, 1e-4, 1e-4, 1e-4, 1e6])[:, None]
        rows[1::4], rows[2::4] = rows[1::4].abs(), -rows[2::4].abs()
        on = torch.ones(1, dtype=torch.long).to(device)
        state = [torch.empty(0, device=device) for _ in range(3)]
        state.append(torch.empty(0, dtype=torch.int32, device=device))
        options = 0.1, *levels, 0, True, symmetric
        return torch.fused_moving_avg_obs_fake_quant(
            rows.to(device), on, on, *state, *options
        ), state

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"])
def test_forward_mode_through_recurrence(fused, kind):
    def program(device):
        layer = getattr(nn, kind)(3, 4, bias=kind != "GRUCell").double().to(device)
        x, tangent = (torch.randn(2, 3, dtype=torch.float64).to(device) for _ in range(2))

        def first(x):
            result = layer(x)
            return result[0] if isinstance(result, tuple) else result

        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(first(forward_ad.make_dual(x, tangent)))
        return tuple(dual), torch.func.jvp(first, (x,), (tangent,))

    assert_matches_cpu(program, strides=False)
