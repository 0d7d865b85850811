"""What crosses the bus, and when the host waits, on the rehearsed accelerator."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from tests.support import on_device

STEPS = 6


def language_model():
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 50))


def training_on(device, lengths):
    """Each batch's tokens and labels are checked on the device."""
    torch.manual_seed(0)
    model = language_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        tokens = torch.randint(50, (4, length + 1)).to(device)
        loss = functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def steady(accelerator, steps, warm_up, read):
    """The values that were read after the warm-up, in which nothing may be compiled."""
    for _ in range(warm_up):
        read(next(steps))
    deferfuse.reset_stats()
    accelerator.reset()
    values = list(map(read, steps))
    assert not deferfuse.stats().compiles and not deferfuse.stats().fallbacks
    return values


def test_a_training_step_makes_one_trip_for_its_loss(accelerator, fused):
    losses = steady(accelerator, training_on("tpu", [8] * (3 + STEPS)), 3, torch.Tensor.item)
    assert accelerator.round_trips == STEPS
    assert accelerator.uploads <= 2 * STEPS  # the batch, and the optimizer's numbers
    expected = [each.item() for each in training_on("cpu", [8] * (3 + STEPS))]
    assert losses == pytest.approx(expected[3:], rel=1e-5)


def test_a_training_step_that_reads_nothing_makes_none(accelerator, fused):
    steady(accelerator, training_on("tpu", [8] * (3 + STEPS)), 3, torch.Tensor.detach)
    assert accelerator.round_trips == 0


def test_a_padded_step_makes_one_trip_for_its_loss(accelerator, fused):
    lengths = [*range(31, 23, -1), *range(23, 23 - STEPS, -1)]
    losses = steady(accelerator, training_on("tpu", lengths), 8, torch.Tensor.item)
    assert accelerator.round_trips == STEPS
    expected = [each.item() for each in training_on("cpu", lengths)]
    assert losses == pytest.approx(expected[8:], rel=1e-5)


@torch.no_grad()
def decoding_on(device, count):
    """Its cache grows by one position for each token."""
    torch.manual_seed(0)
    embed, project, _, head = language_model().to(device)
    token, cache = torch.ones(1, 1).long().to(device), torch.randn(1, 1, 33, 16).to(device)
    for _ in range(count):
        hidden = project(embed(token))[:, None]
        cache = torch.cat([cache, hidden], 2)
        token = head(functional.scaled_dot_product_attention(hidden, cache, cache) + hidden)
        token = token[:, 0].argmax(-1)
        yield token


def test_a_decoding_step_makes_one_trip_for_its_token(accelerator, fused):
    tokens = steady(accelerator, decoding_on("tpu", 10 + STEPS), 10, torch.Tensor.item)
    assert accelerator.round_trips == STEPS
    assert tokens == [each.item() for each in decoding_on("cpu", 10 + STEPS)][10:]


def test_an_upload_that_need_not_block_does_not_and_still_takes_a_copy(accelerator):
    source = torch.arange(64.0)
    sent = source.to("tpu", non_blocking=True)
    source.zero_()
    assert (accelerator.uploads, accelerator.blocking_uploads) == (1, 0)
    torch.testing.assert_close(sent.mul_(2).cpu(), torch.arange(64.0) * 2)


def test_a_late_error_is_raised_once_and_the_device_goes_on(accelerator, fused):
    source = on_device(4)
    accelerator.next_error = "INTERNAL: the chip was reset"
    lost = source.sin()
    with pytest.raises(RuntimeError, match="chip was reset"):
        torch.tpu.synchronize()
    torch.tpu.synchronize()
    with pytest.raises(RuntimeError, match="chip was reset"):
        lost.cos().cpu()
    torch.testing.assert_close(source.cos().cpu(), source.cpu().cos())


def test_a_batch_too_large_for_the_memory_leaves_the_weights(accelerator, fused):
    weight = on_device(256, 256)
    before = weight.cpu()
    accelerator.memory = torch.tpu.memory_allocated() + 2**24
    with pytest.raises(torch.OutOfMemoryError):
        large = torch.ones(2**15, 256, device="tpu") @ weight
        weight.sub_(large.T @ large)
        torch.tpu.synchronize()
    torch.testing.assert_close(weight.cpu(), before)
