"""`defer_and_fuse()` around code that knows nothing of the device."""

import copy
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import deferfuse
from deferfuse.backends.pjrt import buffers
from tests.block.support import assert_same_in_a_block
from tests.support import on_device


def test_a_block_is_one_launch_and_gives_plain_tensors():
    x = torch.randn(4, 4)
    with deferfuse.defer_and_fuse():
        x.cos()
        y = (x * 2 + 1).relu().sum(0)
        assert "stablehlo.multiply" in deferfuse.stablehlo(y)
        assert deferfuse.stats().pending_ops == 5
    assert type(y) is torch.Tensor and y.device.type == "cpu"
    torch.testing.assert_close(y, (x * 2 + 1).relu().sum(0))
    stats = deferfuse.stats()
    assert (stats.launches, stats.recorded_ops, stats.eliminated_ops) == (1, 5, 1)


def saved(x):
    stream = io.BytesIO()
    torch.save({"x": x}, stream)
    return torch.load(io.BytesIO(stream.getvalue()))["x"]


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        repr,
        saved,
        copy.deepcopy,
        lambda x: x.numpy().tolist(),
        lambda x: np.asarray(x).tolist(),
        lambda x: np.from_dlpack(x).tolist(),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: f"{x[1]:.1f}",
        lambda x: bytes(x.untyped_storage()),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x[x > 2],
        lambda x: torch.arange(9).tensor_split(x[:2].long()),
        lambda x: nn.utils.rnn.pack_padded_sequence(torch.ones(8, 4), x.flip(0).long()).batch_sizes,
    ],
)
def test_every_read_sees_pending_writes(read):
    assert_same_in_a_block(lambda: read(torch.tensor([0.0, 1, 2, 3]).mul_(2).add_(1)))


def test_a_numpy_alias_made_inside_stays_in_step():
    def program():
        x = torch.ones(3) * 2
        alias = x.numpy()
        x.add_(1)
        seen = alias.tolist()
        alias[0] = 9
        return seen, x * 2

    assert_same_in_a_block(program)


def test_writes_reach_the_original_and_survive_an_exception():
    x = torch.zeros(2, 3)
    alias, address = x.numpy(), x.data_ptr()
    with pytest.raises(ZeroDivisionError), deferfuse.defer_and_fuse():
        x[1].add_(4)
        x[0].add_(1 / 0)
    assert alias.tolist() == [[0, 0, 0], [4, 4, 4]] and x.data_ptr() == address


def test_a_bad_index_raises_by_the_end_and_spares_the_rest():
    table, total = torch.randn(4, 2), torch.ones(1, 2)
    with pytest.raises(IndexError, match="embedding"), deferfuse.defer_and_fuse():
        good = table * 2
        total += nn.functional.embedding(torch.tensor([4]), table)
    torch.testing.assert_close(good, table * 2)
    assert total.tolist() == [[1, 1]]


def train(steps=3):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model[0].bias = None  # its gradient is zero but for rounding, which Adam would magnify
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 3)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_training_with_dropout_gives_the_cpus_weights_in_one_launch_a_step():
    assert_same_in_a_block(train, rtol=1e-4, atol=1e-6)
    assert deferfuse.stats().materializations == {"optimizer step": 3}


def test_a_hook_can_read_a_gradient():
    def program():
        seen, x = [], torch.randn(3, requires_grad=True)
        y = x * 2
        y.register_hook(lambda gradient: seen.append(gradient.tolist()))
        (y * torch.tensor([1.0, 2, 3]) * 2).sum().backward()
        return seen, x.grad

    assert_same_in_a_block(program)


def test_tiny_ops_on_known_tensors_run_at_once():
    counter, x = torch.tensor(0.0), torch.randn(4)
    with deferfuse.defer_and_fuse():
        y = x * 2
        counter += 1
        assert counter.item() == 1 and deferfuse.stats().launches == 0
        y = y * counter
        counter += 1
    torch.testing.assert_close(y, x * 2)


def test_an_input_is_handed_over_once():
    x = torch.randn(8)
    with mock.patch.object(buffers, "borrow", wraps=buffers.borrow) as borrow:
        with deferfuse.defer_and_fuse():
            for _ in range(3):
                (x * x[1:].sum()).tolist()
        assert [call.args[1].nbytes for call in borrow.call_args_list] == [32]


def test_blocks_nest_and_mix_with_the_device():
    x, there = torch.randn(3), on_device(3)
    with deferfuse.defer_and_fuse():
        with deferfuse.defer_and_fuse():
            doubled = x * 2
        assert deferfuse.stats().launches == 0
        back = (doubled.to("tpu") + there * doubled.sum()).cpu() + 1
    torch.testing.assert_close(back, x * 2 + there.cpu() * (x * 2).sum() + 1)


def test_a_loop_in_a_block_is_found():
    def program():
        state, weight = torch.randn(4, 4), torch.randn(4, 4) / 4
        for _ in range(600):
            state = (state @ weight).cos()
        return state

    assert_same_in_a_block(program)
    assert deferfuse.stats().materializations["repeat"] >= 3 >= deferfuse.stats().compiles
