"""Checks that only the device can make, and mistakes that need no data."""

import pytest
import torch
from torch.nn import functional

import deferfuse
from deferfuse.runtime.runtime import runtime
from tests.conftest import MODES
from tests.support import on_device, on_device_only, this_line


@pytest.fixture(params=["strict", "fused"])
def deferring_errors(request):
    with torch.tpu.set_eager_mode(MODES[request.param]):
        yield


def look_up(table, *ids):
    return functional.embedding(on_device_only(*ids), table)


@pytest.mark.parametrize("index", [4, -1, 2**32 + 1])
def test_a_bad_index_is_named_with_its_line_when_read(deferring_errors, index):
    ids = on_device_only(0, index)
    rows, line = functional.embedding(ids, on_device(4, 2)), this_line()
    with pytest.raises(
        IndexError, match=rf"(?s)embedding at {line} .*\[0, 4\).*test_faults.py:\d+ needed"
    ):
        rows.sum().item()


def test_debug_mode_raises_at_the_call():
    table = on_device(4, 2)
    with torch.tpu.set_eager_mode(MODES["debug"]):
        with pytest.raises(IndexError, match="embedding at"):
            look_up(table, 9)
        torch.testing.assert_close(look_up(table, 1).cpu(), table.cpu()[1:2])


def test_only_what_depends_on_the_bad_op_fails(deferring_errors):
    table = on_device(4, 2)
    first_bad, good, second_bad = (
        look_up(table, 7) + 1,
        look_up(table, 3) + 1,
        look_up(table, 8) + 1,
    )
    for bad in (first_bad, second_bad, first_bad):
        with pytest.raises(IndexError):
            bad.cpu()
    torch.testing.assert_close(good.cpu(), table.cpu()[3:] + 1)


def test_failure_crosses_launches_until_it_is_overwritten(deferring_errors):
    total = look_up(on_device(4, 2), 4)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    for _ in range(3):
        torch.tpu.synchronize()
        total = total * 2
    total[0, 0] = 1.0
    with pytest.raises(IndexError):
        total.cpu()
    assert total.zero_().tolist() == [[0.0, 0.0]]
    torch.tpu.synchronize()
    assert not runtime.failed_values()


def test_a_bad_op_is_found_although_its_result_is_dropped(deferring_errors):
    table = on_device(4, 2)
    look_up(table, 4)
    torch.testing.assert_close((table + 1).cpu(), table.cpu() + 1)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()


def test_a_backward_pass_waits_and_explain_names_the_check(deferring_errors):
    table = on_device(4, 2).requires_grad_()
    loss, line = functional.embedding(on_device_only(4), table).sum(), this_line()
    loss.register_hook(lambda gradient: pytest.fail("the backward pass began"))
    with pytest.raises(IndexError, match=line):
        loss.backward()
    assert table.grad is None
    assert f"{line}: 1 x the host waited for this line's check" in str(deferfuse.explain())


def test_a_read_spares_a_later_write_the_wait(fused):
    table = on_device(4, 2)
    look_up(table, 1).cpu()
    table.mul_(2).add_(1).cpu()
    assert deferfuse.stats().launches == 2 and "waited" not in str(deferfuse.explain())


def test_the_earlier_of_two_errors_is_raised_and_stands_for_both(deferring_errors):
    table = on_device(4, 2)
    look_up(table, 4)
    with pytest.raises(IndexError, match="deferred"):
        table[torch.tensor([9]).to("tpu")]
    torch.tpu.synchronize()


def test_a_check_costs_no_cut_and_no_launch(fused):
    table = on_device(4, 2)
    total = (look_up(table, 1) + look_up(table, 2)).sum()
    assert deferfuse.stats().launches == 0
    total.item()
    assert deferfuse.stats().launches == 1


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:, :2],
        lambda x: x @ x[:2],
        lambda x: x @ x.double(),
        lambda x: x.long().softmax(0),
        lambda x: x.long().add_(0.5),
        lambda x: x.to(torch.int8).fill_(300),
        lambda x: x.sum(2),
        lambda x: x[:1].expand_as(x).add_(1),
        lambda x: x[1:].add_(x[:-1]),
    ],
)
def test_a_mistake_raises_at_the_call_as_on_the_cpu(fused, mistake, size):
    host = torch.randn(size, size)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        mistake(host)
    pending = host.to("tpu") * 2
    with pytest.raises(expected.type):
        mistake(pending)
    assert deferfuse.stats().launches == 0
    torch.testing.assert_close(pending.cpu(), host * 2)


def test_mixing_devices_is_refused(mode):
    with pytest.raises(RuntimeError, match="same device"):
        on_device(3) + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(on_device())
    with pytest.raises(RuntimeError, match="tpu:1 does not exist"):
        torch.ones(3).to("tpu:1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.as_nested_tensor(
            [on_device(n).requires_grad_() for n in (2, 3)]
        ).sin(),
        lambda: torch.quantize_per_tensor(on_device(2), 0.1, 0, torch.qint8),
    ],
)
def test_other_layouts_are_not_supported(make):
    with pytest.raises(NotImplementedError, match="not supported"):
        make()
