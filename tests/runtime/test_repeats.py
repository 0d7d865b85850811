"""Loops with no marker stop compiling, launch without a read, and hold bounded memory."""

import random

import pytest
import torch
from torch import nn

import deferfuse
from deferfuse.graph.region import op_count
from deferfuse.record import loops, native
from deferfuse.runtime.journal import journal
from deferfuse.runtime.runtime import runtime
from deferfuse.runtime.scheduler import Scheduler
from tests.support import assert_matches_cpu, on_device

pytestmark = pytest.mark.usefixtures("fused")


def test_the_period_is_that_of_the_longest_repeating_tail():
    assert loops.period_of_tail([9, 8] + [1, 2, 3] * 5) == 3
    assert loops.period_of_tail(([1, 2] * 4 + [7]) * 3) == 9
    assert loops.period_of_tail([*range(20), 1, 1, 1, 1]) is None


def training(device, *, read_every=0, accumulate=1, evaluate_every=0, by_hand=False):
    """Return a model, and a function that takes the given steps."""
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def run(steps):
        for step in steps:
            loss = model(torch.randn(4, 6).to(device)).square().mean()
            loss.backward()
            if by_hand:
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= 0.01 * parameter.grad
                model.zero_grad()
            elif step % accumulate == accumulate - 1:
                optimizer.step()
                optimizer.zero_grad()
            if read_every and step % read_every == read_every - 1:
                loss.item()
            if evaluate_every and step % evaluate_every == evaluate_every - 1:
                with torch.no_grad():
                    sum(model(torch.randn(9, 6).to(device)).sum() for _ in range(3)).item()

    return model, run


@pytest.mark.parametrize(
    "style",
    [
        {"read_every": 1},
        {"read_every": 7},
        {},
        {"accumulate": 4},
        {"evaluate_every": 5},
        {"by_hand": True},
        {"by_hand": True, "read_every": 7},
    ],
    ids=str,
)
def test_a_training_loop_settles_within_ten_steps(style):
    def program(device):
        model, run = training(device, **style)
        run(range(10))
        before = deferfuse.stats()
        run(range(10, 50))
        if device == "tpu":
            after = deferfuse.stats()
            assert after.compiles == before.compiles
            assert 39 <= after.launches - before.launches <= 3 * 40
        return list(model.parameters())

    assert_matches_cpu(program, rtol=1e-3, atol=1e-5)


def stencil(device):
    grid = torch.rand(8, 8).to(device)
    while True:
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        grid[1:-1, 1:-1] = around / 4
        yield grid


def recurrence(device):
    cell = nn.GRUCell(3, 5).requires_grad_(False).to(device)
    inputs, hidden = torch.randn(1000, 2, 3).to(device), torch.zeros(2, 5).to(device)
    for x in inputs:
        hidden = cell(x, hidden)
        yield hidden


def nested(device):
    state, weight = torch.rand(4, 4).to(device), torch.rand(4, 4).to(device) / 4
    while True:
        for _ in range(157):
            state = (state @ weight).sin()
            yield state
        state = state.exp() + 1


@pytest.mark.parametrize("loop", [stencil, recurrence, nested])
def test_a_loop_with_no_optimizer_and_no_read_settles(loop):
    def program(device):
        steps = loop(device)
        for _ in range(330):
            next(steps)
        before = deferfuse.stats()
        for _ in range(650):
            state = next(steps)
        if device == "tpu":
            after = deferfuse.stats()
            assert after.compiles == before.compiles
            assert 3 <= after.launches - before.launches <= 65
        return state

    assert_matches_cpu(program)


@pytest.fixture
def regions(monkeypatch):
    """The regions that are cut, which are dropped instead of being compiled."""
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "launches_for", lambda _, region, inbox: seen.append(region) or [])
        yield seen
        torch.tpu.synchronize()


def run_stream(choices):
    x, ops = on_device(2), (torch.sin, torch.cos, torch.neg, torch.abs)
    for choice in choices:
        x = ops[choice](x)


@pytest.mark.parametrize("period", [2, 37, 700, 3000, 5000, 20_000, 50_000])
def test_any_period_leads_to_the_same_cuts_in_each_round(regions, period):
    cycle = [0, *random.Random(period).choices(range(1, 4), k=period - 1)]
    run_stream(cycle * max(6, 30_000 // period))
    first, second = regions[: len(regions) // 2], regions[len(regions) // 2 :]
    assert second
    assert {each.fingerprint for each in second} <= {each.fingerprint for each in first}


def test_a_stream_with_no_repeat_is_cut_by_length(regions):
    run_stream(random.Random(0).choices(range(4), k=100_000))
    assert {op_count(each.fingerprint) for each in regions} == {loops.LONGEST_REGION}
    assert deferfuse.stats().pending_ops <= loops.LONGEST_REGION


def test_the_cut_falls_where_little_is_live():
    x, weight = on_device(4), on_device(64, 4)
    for _ in range(100):
        wide = (weight * x).sin().cos()
        x = wide.mean(0)
    assert deferfuse.stats().materializations["repeat"] >= 1
    ops = [node.plan.name for node in journal.builds[-1].program.nodes]
    assert ops[-1] == "mean"


def test_a_stack_of_layers_is_one_launch():
    model = nn.Sequential(*(part for _ in range(120) for part in (nn.Linear(3, 3), nn.Tanh())))
    with torch.no_grad():
        model.to("tpu")(on_device(2, 3)).cpu()
    assert deferfuse.stats().launches == 1


def test_uploads_held_by_pending_ops_are_bounded(monkeypatch):
    monkeypatch.setattr(native.shim.own_tape(), "most_held_bytes", 10 * 4096)
    total = torch.zeros(()).to("tpu")
    for _ in range(50):
        total += torch.ones(1024).to("tpu").sum()
    assert deferfuse.stats().materializations["memory"] >= 4
    assert total.item() == 50 * 1024


def test_nothing_grows_over_thousands_of_steps():
    def sizes():
        torch.tpu.synchronize()
        tables = (
            runtime._values.buffers,
            runtime._scheduler.recipes.recipes,
            runtime._pool.tier1,
            runtime._queue.launches,
        )
        return [*map(len, tables), torch.accelerator.memory_allocated()]

    _, run = training("tpu")
    run(range(20))
    before = sizes()
    run(range(2000))
    assert sizes() == before


@pytest.mark.parametrize(
    "access",
    [
        lambda data, i: data[i] * 2,
        lambda data, i: data[i : i + 8].sum(0),
        lambda data, i: data[:, :, i % 6].add_(i).sum(),
        lambda data, i: data[:, i % 5].copy_(data[:, (i + 1) % 5] * 2).sum(),
        # These rows straddle the base's own, now and then.
        lambda data, i: data.as_strided((3, 4), (6, 1), i).mul_(-1) + 0,
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_moving_offset_compiles_a_constant_number_of_times(access, strict):
    def program(device):
        data = torch.randn(40, 5, 6).to(device)
        results = [access(data, i).cpu() for i in range(8)]
        compiles = deferfuse.stats().compiles
        results += [access(data, i).cpu() for i in range(8, 32)]
        assert deferfuse.stats().compiles == compiles
        return data, results

    modes = torch.tpu.EagerMode
    with torch.tpu.set_eager_mode(modes.DEFER_NEVER if strict else modes.DEFER_AND_FUSE):
        assert_matches_cpu(program, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trains", [True, False])
def test_a_deep_models_step_is_not_split_for_its_length(regions, trains):
    def layer():
        return torch.nn.TransformerEncoderLayer(4, 1, 4, dropout=0, norm_first=True)

    model, batch = torch.nn.Sequential(*(layer() for _ in range(220))).to("tpu"), on_device(3, 4)
    with torch.set_grad_enabled(trains):
        loss = model(batch).sum()
    if trains:
        loss.backward(retain_graph=True)
    least = loops.LONGEST_REGION if trains else loops.PATIENT_LENGTH
    assert not regions and deferfuse.stats().pending_ops > least
