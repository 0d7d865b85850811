"""Foreach and fused optimizers, gradient clipping and loss scaling."""

import math

import pytest
import torch
from torch import optim

import deferfuse
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

SHAPES = [(70, 70), ()]
OPTIMIZERS = [
    (optim.AdamW, {"foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.Adam, {"fused": True, "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    (optim.SGD, {"fused": True}),
    (optim.SGD, {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adagrad, {"fused": True, "lr_decay": 0.1, "weight_decay": 0.1}),
]


def make_parameters(device):
    return [torch.randn(shape).to(device).requires_grad_() for shape in SHAPES]


def take_step(optimizer, parameters):
    for parameter in parameters:
        parameter.grad = (torch.randn(parameter.shape) * 100).to(parameter.device)
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.9
    torch.tpu.synchronize()


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimizer_follows_a_schedule_without_compiling(kind, options):
    def program(device):
        parameters = make_parameters(device)
        optimizer = kind(parameters, lr=0.01, **options)
        for _ in range(2):
            take_step(optimizer, parameters)
        compiles = deferfuse.stats().compiles
        take_step(optimizer, parameters)
        assert deferfuse.stats().compiles == compiles
        return parameters, [optimizer.state[each].get("exp_avg_sq") for each in parameters]

    assert_matches_cpu(program)


def test_learning_rate_in_a_tensor():
    def program(device):
        parameters = make_parameters(device)
        take_step(optim.Adam(parameters, lr=torch.tensor(0.1).to(device), fused=True), parameters)
        return parameters

    assert_matches_cpu(program)


@pytest.mark.parametrize("is_fused", [False, True])
def test_scaler_skips_an_overflow_and_grows_again(is_fused):
    def program(device):
        parameters = make_parameters(device)
        optimizer = optim.Adam(parameters, lr=0.1, fused=is_fused)
        scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2)
        scales = []
        for factor in (1.5, math.inf, 1.5, 1.5):
            optimizer.zero_grad()
            scaler.scale(parameters[0].sum() * parameters[1].detach().sign() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return parameters, parameters[0].grad, scales

    assert_matches_cpu(program)


@pytest.mark.parametrize("order", [2, math.inf])
def test_gradient_clipping(order):
    def program(device):
        parameters = make_parameters(device)
        for parameter in parameters:
            parameter.grad = parameter.detach() * 3
        total = torch.nn.utils.clip_grad_norm_(parameters, 1.0, order, foreach=True)
        return total, [each.grad for each in parameters]

    assert_matches_cpu(program)


def test_foreach_numbers_packed_in_a_cpu_tensor():
    def program(device):
        tensors = [torch.rand(3).to(device), torch.rand(2).to(device)]
        numbers = torch.tensor([0.3, -4.0])
        products = torch._foreach_addcmul(tensors, tensors, tensors, numbers)
        torch._foreach_addcdiv_(products, tensors, tensors, numbers)
        return products

    assert_matches_cpu(program)
