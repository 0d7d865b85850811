"""Whole training runs follow the CPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from bench import models
from deferfuse.record import native
from examples.train_gpt import Shape, make_step
from tests.conftest import MODES
from tests.support import assert_matches_cpu


@pytest.mark.parametrize("name", ["strict", "fused"])
def test_fifty_gpt_steps_follow_the_cpu_and_stop_compiling(name):
    shape = Shape(layers=2, width=32, heads=2, length=16, batch=4)
    step = make_step("cpu", shape, 50)
    expected = [step() for _ in range(50)]
    with torch.tpu.set_eager_mode(MODES[name]):
        step = make_step("tpu", shape, 50)
        losses = [step() for _ in range(3)]
        deferfuse.reset_stats()
        losses += [step() for _ in range(47)]
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    stats = deferfuse.stats()
    assert (stats.compiles, stats.fallbacks) == (0, {})
    assert stats.launches == (47 if name == "fused" else stats.recorded_ops)


def test_the_first_step_compiles_what_the_second_needs(fused):
    model, x = models.resnet((3, 3)).to("tpu"), torch.randn(2, 3, 20, 20).to("tpu")
    for _ in range(2):
        model.zero_grad()
        model(x).sum().backward()
        torch.tpu.synchronize()
    assert deferfuse.stats().compiles == 1


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, amsgrad=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        torch.optim.Rprop,
    ],
    ids=["adamw", "fused", "sgd", "rprop"],
)
def test_an_optimizers_first_step_is_no_compile_of_its_own(fused, make, monkeypatch):
    monkeypatch.setattr(native.shim.own_tape(), "most_held_bytes", 16)

    def program(device):
        model, x = nn.Linear(3, 2).to(device), torch.randn(5, 3).to(device)
        optimizer = make([{"params": [model.weight]}, {"params": [model.bias]}], lr=0.1)

        def closure():
            optimizer.zero_grad()
            model(x).square().mean().backward()

        for _ in range(3):
            optimizer.step(closure)
        assert "_init_group" not in vars(optimizer)
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_matches_cpu(program, rtol=1e-4, atol=1e-5)
    assert (deferfuse.stats().launches, deferfuse.stats().compiles) == (3, 1)


def test_a_grad_scaler_skips_the_steps_that_overflow(fused):
    def program(device):
        model, x = nn.Linear(3, 2).to(device), torch.randn(5, 3).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, scales = torch.amp.GradScaler(device, 2.0**19, growth_interval=2), []
        for _ in range(8):
            with torch.autocast(device, torch.float16):
                loss = model(x).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert min(scales) < 2.0**19
        return scales, model.state_dict()

    assert_matches_cpu(program, rtol=1e-2, atol=1e-3)


def steps_of(model, loss_of, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict()


def test_a_llama_block(fused):
    def program(device):
        x, positions = torch.randn(2, 8, 16).to(device), torch.arange(8, device=device)
        return steps_of(
            models.LlamaBlock(16, 2).to(device), lambda block: block(x, positions).square().mean()
        )

    assert_matches_cpu(program, rtol=1e-3, atol=1e-5)


@pytest.mark.smoke
def test_a_resnet(fused):
    def program(device):
        images, labels = torch.randn(4, 3, 32, 32).to(device), torch.randint(10, (4,)).to(device)
        return steps_of(
            models.resnet((4, 8)).to(device),
            lambda model: functional.cross_entropy(model(images), labels),
        )

    assert_matches_cpu(program, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_made_before_the_move_trains_the_model(fused, kind):
    def program(device):
        model, x = models.mlp(4, 1), torch.randn(5, 4).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **kind)
        return steps_of(model.to(device), lambda model: model(x).square().mean(), optimizer)

    assert_matches_cpu(program, rtol=1e-3, atol=1e-5)


def test_parameters_that_are_views_of_one_flat_buffer(mode):
    def program(device):
        flat, x = torch.randn(30).to(device), torch.randn(5, 3).to(device)
        model = nn.ParameterList([flat[2:14].view(4, 3).t(), flat[14:18], flat[18:].view(4, 3)])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        losses, _ = steps_of(
            model, lambda each: ((x @ each[0] + each[1]).tanh() @ each[2]).sum(), optimizer
        )
        return losses, flat

    assert_matches_cpu(program, rtol=1e-3, atol=1e-5)


def test_running_statistics_that_nobody_reads_stay_right(mode):
    def program(device):
        norm = nn.BatchNorm1d(2, momentum=None).to(device)
        for _ in range(12):
            norm(torch.randn(6, 2).to(device)).cpu()
        return norm.state_dict()

    assert_matches_cpu(program)
