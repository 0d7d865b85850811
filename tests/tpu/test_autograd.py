"""Autograd's features, autocast and function transforms."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import assert_matches_cpu


def network(device):
    return nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 2)).to(device)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_double_backward(mode):
    def program(device):
        model, x = network(device), torch.randn(4, 3).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.norm().backward()
        return gradients(model)

    assert_matches_cpu(program, rtol=1e-4, atol=1e-5)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] * 4


def test_custom_functions_and_hooks_that_read(mode):
    def program(device):
        model, seen = network(device), []
        model[1].register_full_backward_hook(
            lambda _, inputs, outputs: seen.append(inputs[0].cpu())
        )
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        Doubling.apply(model(torch.randn(4, 3).to(device))).sum().backward()
        return seen, gradients(model)

    assert_matches_cpu(program)


def test_changing_a_saved_tensor_is_caught(fused):
    y = torch.ones(2, device="tpu", requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_can_cross_devices(fused):
    def program(device):
        x = torch.randn(3, requires_grad=True)
        (x.to(device).sin().cpu() * x).sum().backward()
        return x.grad

    assert_matches_cpu(program)


def test_inference_mode(fused):
    def program(device):
        model = network(device)
        with torch.inference_mode():
            result = model(torch.randn(4, 3).to(device)).add_(1).t()[0]
        return result, result.is_inference()

    assert_matches_cpu(program)


def test_function_transforms(fused):
    def program(device):
        weight, rows = torch.randn(3, 3).to(device), torch.randn(5, 3).to(device)

        def loss(weight, row):
            return (weight @ row).tanh().sum()

        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weight, rows)
        return each, torch.func.jacfwd(loss)(weight, rows[0])

    assert_matches_cpu(program)


def test_a_default_device(fused):
    def program(device):
        with torch.device(device):
            x = torch.arange(6.0, requires_grad=True)
            (x * torch.tensor([2.0]) + torch.ones(6)).logsumexp(0).backward()
        return x.grad, x.device.type == device

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_autocast_chooses_the_cpus_dtypes(fused, dtype):
    def program(device):
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 3)).to(device)
        x = torch.randn(5, 2, 8).to(device)
        with torch.autocast(device, dtype=dtype):
            hidden = model(x)
            joined = torch.cat([hidden, x[:, :, :3]], 1)
            loss = functional.mse_loss(hidden, torch.zeros_like(hidden))
        loss.backward()
        assert hidden.dtype == (dtype or torch.bfloat16)
        return hidden, joined, loss, model[2].weight.grad

    # Two roundings to bfloat16, of values near 1.
    assert_matches_cpu(program, rtol=1.6e-2, atol=1.6e-2)


def test_grad_scaler_skips_a_step_that_overflows(fused):
    def program(device):
        model, scales = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=2)
        for factor in (1.0, float("inf"), 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 3).to(device)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    assert_matches_cpu(program)
