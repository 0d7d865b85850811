"""A bad op or a Ctrl-C in a block loses no write that came before it."""

import itertools
import sys

import pytest
import torch
from torch import nn

import deferfuse
from deferfuse.record import native


def test_a_write_that_is_not_deferred_waits_for_a_check_too():
    count = torch.tensor(0)
    with pytest.raises(IndexError), deferfuse.defer_and_fuse():
        torch.zeros(3)[torch.tensor([1.0, 9.0]).sqrt().long()]
        count += 1
    assert count == 0


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=["known", "from floats"])
@pytest.mark.parametrize("reads", [True, False])
def test_a_bad_index_stops_the_writes_where_the_cpu_would(reads, dtype):
    counter, copied, later = torch.zeros(3), torch.zeros(3), torch.zeros(3)
    with pytest.raises(IndexError, match="index at test_failures"), deferfuse.defer_and_fuse():
        for index in (0, 1, 2, 0, 1, 99):
            picked = counter[torch.tensor([index] * 3, dtype=dtype).long()]
            counter.add_(1 + 0 * picked)
            copied.copy_(picked)
            if reads:
                counter.sum().item()
        later.add_(1)
    assert (counter.tolist(), copied.tolist(), later.tolist()) == ([5] * 3, [4] * 3, [0] * 3)
    assert picked.isnan().all() if dtype.is_floating_point else picked.tolist() == [4] * 3


def test_the_block_goes_on_after_an_error_is_caught_in_it():
    x = torch.ones(3)
    with deferfuse.defer_and_fuse():
        with pytest.raises(IndexError):
            x.mul_(2).add_(x[(x * 7).long()])
        x.add_(1)
    assert x.tolist() == [3] * 3


@pytest.mark.parametrize("bad", ["token", "label"])
def test_a_bad_batch_is_skipped_as_on_the_cpu(bad):
    def train(scope):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))
        optimizer, skipped = torch.optim.Adam(model.parameters()), []
        for step in range(4):
            tokens = torch.tensor([0, 1, 5 if (step, bad) == (2, "token") else 4])
            labels = torch.tensor([0, -100, 3 if (step, bad) == (2, "label") else 2])
            try:
                with scope():
                    nn.functional.cross_entropy(model(tokens), labels).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            except IndexError:
                skipped.append(step)
        return model.state_dict(), skipped

    torch.testing.assert_close(train(deferfuse.defer_and_fuse), train(torch.enable_grad))


def test_a_refused_compile_leaves_the_ops_for_later():
    x = torch.ones(29)
    with pytest.raises(deferfuse.RecompileError), deferfuse.no_recompile():  # noqa: SIM117
        with deferfuse.defer_and_fuse():
            y = x.mul_(2).atan() * 3
    torch.testing.assert_close(
        (x + 0, y), (torch.full([29], 2.0), torch.full([29], 2.0).atan() * 3)
    )
    with deferfuse.defer_and_fuse():
        pass
    assert not native.shim.is_holding_memory()


def interrupted_at(number, function):
    """Raise KeyboardInterrupt at this call or return of a Python function, if it comes."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        code = frame.f_code
        # Closing an unfinished generator is such a call, in which no real signal is handled.
        is_ours = "deferfuse" in code.co_filename and code.co_name != "<genexpr>"
        if event in ("call", "return") and is_ours and next(events) == number:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_point_loses_no_write_and_ends_the_block():
    def step():
        with deferfuse.defer_and_fuse():
            x.add_(table[index])
            done.append((x * 2).sum().item())
            x.add_(1)
            done.append(None)

    table, index = torch.ones(4), torch.arange(4)
    for number in itertools.count(-1):
        x, done = torch.zeros(4), []
        was_interrupted = interrupted_at(number, step)
        assert not native.shim.is_recording() and not native.shim.is_holding_memory()
        assert torch.tpu.eager_mode is not torch.tpu.EagerMode.DEFER_AND_FUSE
        assert len(done) <= x[0] <= len(done) + 1 and done[:1] in ([], [8])
        if number >= 0 and not was_interrupted:
            break
    assert number > 100
