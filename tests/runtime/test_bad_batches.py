"""A bad batch raises where the CPU does, and leaves everything as the CPU does."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from tests.conftest import MODES
from tests.support import assert_matches_cpu, on_device, on_device_only

OPTIMIZERS = {
    "AdamW": lambda each: torch.optim.AdamW(each, 0.1, weight_decay=0.5),
    "NAdam": lambda each: torch.optim.NAdam(each, 0.1),
    "fused Adam": lambda each: torch.optim.Adam(each, 0.1, fused=True),
    "dampened SGD": lambda each: torch.optim.SGD(each, 0.1, momentum=0.9, dampening=0.1),
}
UPDATES = {
    "add_": lambda x, row: x.add_(row),
    "copy_": lambda x, row: x.copy_(row),
    "out=": lambda x, row: torch.mul(row.expand(4, 2), 2, out=x),
    "a slice": lambda x, row: x[1:3].copy_(row),
    "a scatter": lambda x, row: x.t().index_copy_(1, torch.tensor([2]).to("tpu"), row.t()),
    "a list": lambda x, row: torch._foreach_add_([x, *x.clone()], [row, *row.expand(4, 2)]),
    "an upload": lambda x, row: x.copy_(torch.ones(4, 2)),
    "one that does not depend on it": lambda x, row: x.mul_(0.5),
}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def bad_row():
    return functional.embedding(on_device_only(9), on_device(4, 2))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4, momentum=None))
        self.classes, self.other = nn.Linear(4, 5), nn.Linear(4, 1)

    def forward(self, tokens, labels):
        hidden = self.body(tokens)
        loss = functional.cross_entropy(self.classes(hidden), labels)
        return loss + self.other(hidden).square().mean()


def train(device, optimizer, bad, lengths=(6,) * 4, wrap=lambda model: model, is_hidden=False):
    """It reads nothing, so an error that came late would come in another step."""

    def send(indices):
        return indices.float().to(device).long() if is_hidden else indices.to(device)

    model = TwoHeads().to(device)
    optimizer, scaler = OPTIMIZERS[optimizer](model.parameters()), torch.amp.GradScaler(device)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    forward, total, failed = wrap(model), torch.zeros(()).to(device), []
    for step, length in enumerate(lengths):
        tokens, labels = torch.randperm(length) % 10, torch.randint(5, (length,))
        labels[1] = -100
        tokens[0] += 10 * (bad.get(step) == "token")
        labels[0] += 5 * (bad.get(step) == "label")
        try:
            loss = forward(send(tokens), send(labels))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            total += loss.detach()
        except IndexError:
            failed.append(step)
    gradients = [each.grad for each in model.parameters()]
    hosts = scaler.state_dict(), schedule.get_last_lr(), optimizer.state_dict()["state"]
    return failed, total, model.state_dict(), gradients, hosts


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_goes_on_after_bad_batches(fused, optimizer):
    assert_matches_cpu(lambda device: train(device, optimizer, {0: "label", 2: "token"}), **CLOSE)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_it_does_in_each_mode_whoever_finds_the_index(mode, is_hidden):
    bad = {1: "label", 2: "token"}
    assert_matches_cpu(lambda device: train(device, "AdamW", bad, is_hidden=is_hidden), **CLOSE)


def test_a_padded_step_is_skipped_too(fused):
    lengths = range(9, 25)
    assert_matches_cpu(lambda device: train(device, "AdamW", {13: "label"}, lengths), **CLOSE)
    assert "padded" in str(deferfuse.explain())


def test_so_is_a_step_under_spmd_safe():
    def program(device):
        wrap = torch.tpu.distributed.spmd_safe if device == "tpu" else lambda model: model
        return train(device, "dampened SGD", {1: "token"}, wrap=wrap)

    assert_matches_cpu(program, **CLOSE)


def test_so_is_a_step_of_a_compiled_model(fused):
    def program(device):
        backend = "tpu" if device == "tpu" else "eager"
        return train(
            device, "AdamW", {1: "token"}, wrap=lambda each: torch.compile(each, backend=backend)
        )

    torch.compiler.reset()
    assert_matches_cpu(program, **CLOSE)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_so_is_a_step_in_a_block(is_hidden):
    def run(scope):
        torch.manual_seed(0)
        with scope:
            return train("cpu", "NAdam", {0: "label", 2: "token"}, is_hidden=is_hidden)

    expected = run(contextlib.nullcontext())
    torch.testing.assert_close(run(deferfuse.defer_and_fuse()), expected, **CLOSE)
    assert deferfuse.stats().launches and not deferfuse.stats().fallbacks


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_a_write_waits_for_a_check_of_the_devices(mode, update, is_cut):
    x, other = on_device(4, 2), on_device(3)
    expected = x.cpu() * 2
    x.mul_(2)
    with pytest.raises(IndexError, match="embedding at test_bad_batches"):
        row = bad_row()
        if is_cut:
            (other + 1).cpu()
        UPDATES[update](x, row)
    torch.tpu.synchronize()
    torch.testing.assert_close(x.cpu(), expected)


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_write_at_a_bad_index_raises_at_its_call_and_writes_nothing(mode, is_pending):
    x = on_device(2**19, 2)
    expected = x.cpu() + is_pending
    x = x + 1 if is_pending else x
    for index in (torch.tensor([1, 2**19]).to("tpu"), on_device_only(1, 2**19)):
        with pytest.raises(IndexError):
            x[index] = 7.0
    x[on_device_only(0)] = expected[0] = 5.0
    torch.testing.assert_close(x.cpu(), expected)


def test_a_bad_index_leaves_its_own_out_tensor_as_it_was(mode):
    out = on_device(2)
    expected = out.cpu()
    with pytest.raises(IndexError):
        torch.index_select(on_device(3), 0, on_device_only(1, 5), out=out)
    assert torch.equal(out.cpu(), expected)


def test_a_compiled_graph_that_raises_updates_nothing(mode):
    @torch.compile(backend="tpu")
    def step(table, index, rows, count):
        rows.copy_(table[index])
        count.add_(1)

    torch.compiler.reset()
    rows, count = torch.ones(2).to("tpu"), torch.ones(2).to("tpu")
    with pytest.raises(IndexError):
        step(on_device(3), on_device_only(1, 5), rows, count)
    assert rows.tolist() == count.tolist() == [1, 1]


def test_a_bad_index_in_a_backward_pass_raises_there(mode):
    x = on_device(2).requires_grad_()
    x.register_hook(lambda gradient: gradient[on_device_only(0, 5)])
    with pytest.raises(IndexError):
        (x * 2).sum().backward()


@pytest.mark.parametrize("name", ["strict", "fused"])
def test_a_value_that_has_failed_takes_no_tensor_with_it(name):
    x = on_device(4, 2)
    expected = x.cpu()
    with torch.tpu.set_eager_mode(MODES[name]):
        row = bad_row()
        with pytest.raises(IndexError):
            row.cpu()
        for update in ("add_", "copy_"):
            with pytest.raises(IndexError):
                UPDATES[update](x, row * 2)
                x.cpu()
    torch.testing.assert_close(x.cpu(), expected)
