"""A step that fails is raised once, and leaves the model as the CPU does."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from deferfuse.backends.pjrt import buffers, client
from deferfuse.runtime import queue
from tests.support import assert_matches_cpu, on_device, run_python

OPTIMIZERS = {
    "AdamW": lambda each: torch.optim.AdamW(each, 0.1, weight_decay=0.5),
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
}


def bad_row():
    return functional.embedding(torch.tensor([9]).to("tpu"), on_device(4, 2))


def train(device, optimizer, bad_steps, lengths=(3,) * 4, depth=0, reads=True, sets_to_none=True):
    layers = [nn.Embedding(10, 4), *(nn.LayerNorm(4) for _ in range(depth)), nn.Linear(4, 5)]
    model = nn.Sequential(*layers).to(device)
    optimizer, failed = OPTIMIZERS[optimizer](model.parameters()), []
    for step, length in enumerate(lengths):
        tokens, labels = torch.randint(10, (length,)), torch.randint(5, (length,))
        labels[0] += 5 * (step in bad_steps)
        try:
            optimizer.zero_grad(sets_to_none)
            loss = functional.cross_entropy(model(tokens.to(device)), labels.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            loss.item() if reads else torch.tpu.synchronize()
        except IndexError:
            failed.append(step)
    return failed, model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_goes_on_after_a_bad_label(mode, optimizer):
    assert_matches_cpu(lambda device: train(device, optimizer, {0, 2}), rtol=1e-4, atol=1e-5)


def test_synchronize_reports_a_bad_batch(mode):
    assert_matches_cpu(
        lambda device: train(device, "AdamW", {1}, reads=False), rtol=1e-4, atol=1e-5
    )


def test_a_padded_step_on_joined_tensors_is_skipped_too(fused):
    assert_matches_cpu(lambda device: train(device, "AdamW", {2}, depth=16), rtol=1e-3, atol=1e-4)
    lengths = (9, 11, 13, 15, 17)
    assert_matches_cpu(lambda device: train(device, "AdamW", {3}, lengths), rtol=1e-4, atol=1e-5)
    assert "padded" in str(deferfuse.explain())


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_from_a_failed_value_is_skipped(mode, update, is_cut):
    x, other = on_device(4, 2), on_device(3)
    expected = x.cpu() * 2
    x.mul_(2)
    with pytest.raises(IndexError):
        row = bad_row()
        if is_cut:
            (other + 1).cpu()
        UPDATES[update](x, row)
        x.cpu()
    torch.tpu.synchronize()
    torch.testing.assert_close(x.cpu(), expected)


def test_a_chain_of_updates_is_not_half_applied(mode):
    x = on_device(4, 2)
    expected = x.cpu()
    with pytest.raises(IndexError, match="embedding"):
        x.sub_(bad_row()).mul_(0.5)
        torch.tpu.synchronize()
    torch.testing.assert_close(x.cpu(), expected)


def test_an_update_at_a_bad_index_writes_nothing(mode):
    x = on_device(4, 2)
    expected = x.cpu()
    with pytest.raises(IndexError):
        x[torch.tensor([1, 4]).to("tpu")] = 7.0
        torch.tpu.synchronize()
    torch.testing.assert_close(x.cpu(), expected)


def test_only_a_dependent_read_reports_a_skipped_update(fused):
    x, other = on_device(1, 2), on_device(3)
    expected = x.cpu() + 1
    x += bad_row()
    (other * 2).cpu()
    later = x + 1
    (other * 3).cpu()
    with pytest.raises(IndexError):
        later.cpu()
    torch.testing.assert_close(later.cpu(), expected)


def test_a_guarded_write_to_a_cache_does_not_copy_it(fused):
    cache, place = on_device(4096, 2), torch.tensor([3]).to("tpu")
    row = functional.embedding(place, on_device(4, 2))
    cache.index_copy_(0, place, row)
    cache[7:8] = row
    lines = deferfuse.stablehlo(cache).splitlines()
    assert not [line for line in lines if "select" in line and "4096" in line]


def test_a_step_that_does_not_fit_leaves_the_weights_for_a_smaller_one(mode, monkeypatch):
    monkeypatch.setattr(client, "free_memory", lambda: 2**25)

    def program(device):
        model = nn.Linear(1, 2**10).to(device)
        optimizer = OPTIMIZERS["AdamW"](model.parameters())
        for size in (8, 2**14, 8):
            is_large = size > 8
            with pytest.raises(torch.OutOfMemoryError) if is_large else contextlib.nullcontext():
                if is_large and device == "cpu":
                    raise torch.OutOfMemoryError
                optimizer.zero_grad()
                output = model(torch.ones(size, 1).to(device))
                output.square().mean().backward()
                optimizer.step()
                output[0, 0].item()
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_matches_cpu(program)


@pytest.mark.long
def test_the_fit_is_judged_against_the_limit_of_the_process():
    code = """
        import resource, torch
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        weight = torch.ones(2).to("tpu")
        (weight * 2).cpu()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
        try:
            weight.add_(1)
            torch.ones(2**30, device="tpu")[-3:].cpu()
        except torch.OutOfMemoryError:
            print(weight.tolist())
    """
    assert run_python(code).output == "[2.0, 2.0]\n"


def test_an_error_that_arrives_late_is_raised_once(mode, monkeypatch):
    errors = [buffers.DeviceError("RESOURCE_EXHAUSTED: late")]
    monkeypatch.setattr(queue, "wait_for", lambda launched: errors.pop() if errors else None)
    with pytest.raises(torch.OutOfMemoryError, match="late"):
        on_device(3).sin()
        if mode is not torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING:
            torch.tpu.synchronize()
    torch.tpu.synchronize()
