"""The host decides checks and answers reads from what it knows of the device's integers."""

import gc
import random

import pytest
import torch
from torch.nn import functional

import deferfuse
from deferfuse.record import native
from deferfuse.record.knowledge import facts, runs, steps
from deferfuse.record.knowledge.facts import kept
from tests.compile.support import compiled_on
from tests.support import on_device, on_device_only, reading_from_the_device, this_line

# Each gives indices within [0, 6) for a shift of 0. `x` is of floats, with 6 columns.
KNOWN = {
    "an upload": lambda put, x: put([0, 5, 2]),
    "narrow integers": lambda put, x: put([0, 5]).to(torch.uint8).int(),
    "a view": lambda put, x: put([[9, 0], [9, 5]]).t()[1],
    "arange": lambda put, x: torch.arange(1, 6, device=x.device),
    "a factory": lambda put, x: torch.full([2], 5, device=x.device),
    "positions from a mask": lambda put, x: put([1] * 6).cumsum(0) - 1,
    "a write in place": lambda put, x: put([7, 1, 7]).masked_fill_(put([True, False, True]), 5),
    "a write to a part": lambda put, x: put([7, 1]).index_put_((put([0]),), put(5)),
    "a selection": lambda put, x: put([5, -100, 1]).masked_select(put([True, False, True])),
}
RANGED = {
    "argmax": lambda x: x.argmax(1),
    "max": lambda x: x.max(1).indices,
    "topk": lambda x: x.topk(2).indices.flatten(),
    "sort": lambda x: x.flatten().argsort() // 2,
    "randint": lambda x: torch.randint(6, [4], device=x.device),
    "randperm": lambda x: torch.randperm(6, device=x.device),
    "searchsorted": lambda x: torch.searchsorted(x[0, :5].sort().values, x[1]),
    "floats of known integers": lambda x: torch.tensor([1, 200]).to("tpu").float().log().long(),
    "pooling": lambda x: functional.max_pool2d(x[None, :1], (1, 2), return_indices=True)[1].ravel(),
    "clamp": lambda x: (x * 9).long().clamp(0, 5),
    "remainder": lambda x: (x * 9).long() % 6,
    "copies": lambda x: torch.cat([x.argmax(1), x.argmin(1)]).flip(0).repeat(2)[x.argmax(1)],
    "where": lambda x: torch.where(x[:, 0] > 0, x.argmax(1), 3),
    "a count": lambda x: (x[:, :5] > 0).sum(1),
    "a switch": lambda x: x.argmax(1) * (on := (x[:, 0] > 0).long()) + 5 * (1 - on),
}


def is_compiled_with_a_check():
    return native.shim.own_tape().has_pending_checks


@pytest.mark.parametrize("source", KNOWN)
def test_a_bad_index_raises_at_the_call_with_the_cpus_error(fused, source):
    def look_up(device, shift):
        x = torch.ones(6, 6).to(device)
        index = KNOWN[source](lambda each: torch.tensor(each).to(device), x)
        return functional.embedding(index + shift, x)

    with pytest.raises(IndexError) as expected:
        look_up("cpu", 1)
    with pytest.raises(IndexError) as raised:
        look_up("tpu", 1)
    assert str(raised.value) == str(expected.value)
    assert raised.value.__notes__ == [f"It was raised by embedding at {this_line(-7)}."]
    rows = look_up("tpu", 0)
    assert not is_compiled_with_a_check() and not deferfuse.stats().launches
    torch.testing.assert_close(rows.cpu(), look_up("cpu", 0))


@pytest.mark.parametrize("source", RANGED)
def test_a_range_decides_a_check_only_if_it_fits(fused, source):
    index = RANGED[source](on_device(2, 6))
    functional.embedding(index, on_device(6, 2))
    assert not is_compiled_with_a_check()
    functional.embedding(index, on_device(5, 2))
    assert is_compiled_with_a_check()


def test_a_decided_check_is_not_in_the_executable(fused):
    table = on_device(6, 2)
    decided = deferfuse.stablehlo(functional.embedding(torch.tensor([1]).to("tpu"), table))
    left = deferfuse.stablehlo(functional.embedding(on_device_only(1), table))
    assert "xi1>" not in decided.partition("->")[2].partition("\n")[0]
    assert "stablehlo.reduce" in left and "stablehlo.reduce" not in decided


def test_two_switches_are_not_taken_for_one(fused):
    x, table = torch.tensor([[1.0, 0, 0, 0, 0, 9], [-1, 0, 0, 0, 0, 9]]).to("tpu"), on_device(6, 2)
    first, second = (x[:, 0] > 0).long(), (x[:, 0] < 0).long()
    functional.embedding(x.argmax(1) * first + 5 * (1 - first), table).cpu()
    with pytest.raises(IndexError):
        functional.embedding(x.argmax(1) * first + 5 * (1 - second), table).cpu()


def test_each_row_of_nonzero_has_its_own_range(fused):
    x = on_device(3, 40)
    picked = x[x > 0]
    assert not is_compiled_with_a_check()
    torch.testing.assert_close(picked.cpu(), x.cpu()[x.cpu() > 0])


@pytest.mark.parametrize("ignored", [-100, 255])
def test_a_large_upload_keeps_a_range_that_tells_labels_from_the_ignored(fused, ignored):
    labels = torch.randint(3, (facts.MOST_ELEMENTS + 1,))
    labels[::7] = ignored
    scores, before = torch.empty(len(labels), 3, device="tpu"), kept.bytes
    functional.nll_loss(scores, sent := labels.to("tpu"), ignore_index=ignored)
    assert not is_compiled_with_a_check() and kept.bytes <= before
    labels[1] = 3
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        functional.nll_loss(scores, labels.to("tpu"), ignore_index=ignored)
    # A part of it may lack the element that is out of range.
    functional.embedding(sent[1:3], on_device(3, 2))
    assert is_compiled_with_a_check()


def test_the_hosts_copies_are_bounded(fused, monkeypatch):
    monkeypatch.setattr(facts, "MOST_BYTES", 2**16)
    batches = [torch.full([2**10], at).to("tpu") for at in range(40)]
    assert kept.bytes <= 2**16
    # The oldest has only its range left, which still decides.
    with pytest.raises(IndexError):
        functional.embedding(batches[3], on_device(3, 2))
    assert batches[3].tolist() == [3] * 2**10
    del batches
    gc.collect()
    torch.tpu.synchronize()
    assert kept.bytes < 2**13


def test_a_read_of_known_integers_cuts_nothing(fused):
    x, mask = on_device(3) * 2, torch.tensor([[1, 1, 0], [1, 1, 1]]).to("tpu")
    positions = torch.arange(3, device="tpu")
    assert not mask.all() and (positions.diff() == 1).all()
    assert (mask.cumsum(1) - 1).tolist() == [[0, 1, 1], [0, 1, 2]]
    assert mask.nonzero().shape == (5, 2) and x[positions > 0].shape == (2,)
    assert not deferfuse.stats().materializations and not deferfuse.stats().launches


def test_nor_does_it_in_a_block():
    mask, x = torch.tensor([[1, 1, 0], [1, 1, 1]]), torch.randn(3)
    with deferfuse.defer_and_fuse():
        doubled, ends = x * 2, mask.cumsum(1) - 1
        assert ends.tolist() == [[0, 1, 1], [0, 1, 2]] and not mask.all()
        assert not deferfuse.stats().launches
        ends += 1
    assert ends.tolist() == [[1, 2, 2], [1, 2, 3]] and torch.equal(doubled, x * 2)


def test_a_block_sees_memory_that_has_changed():
    index, table = torch.tensor([0, 1]), torch.ones(3, 2)
    with deferfuse.defer_and_fuse():
        functional.embedding(index + 1, table)
        index.numpy()[1] = 2
        with pytest.raises(IndexError, match="index out of range in self"):
            functional.embedding(index + 1, table)


def test_integers_made_from_floats_are_read_from_the_device(fused):
    assert (torch.arange(4, device="tpu") / 3 * 3).long().tolist() == [0, 1, 2, 3]
    assert deferfuse.stats().launches == 1


def test_an_upload_is_known_as_it_was_sent(fused):
    source = torch.tensor([1, 2])
    sent = source.to("tpu")
    source.zero_()
    assert (sent + 1).tolist() == [2, 3]


def test_a_long_history_is_forgotten_unless_it_is_needed(fused):
    unread, read = torch.zeros(1).long().to("tpu"), torch.zeros(1).long().to("tpu")
    for step in range(1, 600):
        unread, read = unread + 1, read + 1
        assert step % 100 or read.item() == step
    assert "read" not in deferfuse.stats().materializations
    assert read.item() == unread.item() == 599
    assert deferfuse.stats().materializations["read"] == 1


def test_a_compiled_graph_raises_at_its_call(mode):
    def function(table, tokens, labels):
        shifted = functional.pad(labels, (0, 1), value=-100)[1:]
        return functional.cross_entropy(functional.embedding(tokens, table), shifted)

    run, table = compiled_on("tpu", function), on_device(4, 3)
    good = torch.tensor([0, 1, 2])
    for tokens, labels, message in ((good + 2, good, "index out"), (good, good + 1, "Target 3")):
        with pytest.raises(IndexError, match=message):
            run(table, tokens.to("tpu"), labels.to("tpu"))
    loss = run(table, good.to("tpu"), good.to("tpu"))
    assert not is_compiled_with_a_check()
    torch.testing.assert_close(loss.cpu(), function(table.cpu(), good, good))


def test_a_compiled_graphs_integers_keep_their_range(fused):
    index = compiled_on("tpu", lambda x: (x * 2).argmax(1))(on_device(2, 6))
    functional.embedding(index, on_device(6, 2))
    assert not is_compiled_with_a_check()


def test_a_compiled_decoders_lengths_stay_known(fused):
    def decode(table, *lengths):
        rows = [table[each] for each in lengths]
        for each in lengths:
            each += 1
        return sum(rows)

    run, table = compiled_on("tpu", decode), torch.arange(30.0).to("tpu")
    for _ in range(2):
        lengths = [torch.zeros(1, dtype=torch.long).to("tpu") for _ in range(24)]
        assert [run(table, *lengths).item() for _ in range(30)] == [*range(0, 720, 24)]
        with pytest.raises(IndexError):
            run(table, *lengths)
    assert "check" not in deferfuse.stats().materializations


EXPRESSIONS = (
    *("a + b", "a - 3 * b", "7 - a", "a * b", "-a", "a.abs()", "a & b", "a & 5", "a // 3"),
    *("a // (b.abs() + 1).clamp(1, 9)", "a % 5", "a.fmod(4)", "a.div(2, rounding_mode='trunc')"),
    *("a.clamp(-2, 9)", "a.clamp(min=b)", "a.maximum(b)", "a.clamp_max(3)", "a.cumsum(1)"),
    *("a.to(torch.int8).long()", "(a.to(torch.uint8) + 200).long()", "a.abs().cumsum(0)"),
    *("a.sum(1, keepdim=True) + b", "a.sort(1).values", "a.sort(0).indices", "a.tril()"),
    *("a.where(b > 0, -100)", "a.masked_fill(b < a, 255)", "torch.cat([a[:1], b[1:]])"),
    *("a * (on := (b > 0).long()) + 9 * (1 - on)", "a.gather(1, b % 4)", "a.roll(1, 0)"),
    *("a.scatter(1, (b % 4)[:, :1], 77)", "F.pad(a, (1, -1), value=-9)", "a.t().flip(0)"),
    *("(a.float() * 0.7).long()", "a.int().mul(2**30).long()", "a.cummax(1).indices"),
    *("a.clone().index_fill_(0, b[0, :1] % 4, -50)", "a.count_nonzero(0) + b", "a[b[0] % 4]"),
)


@pytest.mark.parametrize("has_elements", [True, False], ids=["elements", "ranges"])
@pytest.mark.parametrize("seed", range(3))
def test_what_the_host_works_out_holds_on_the_device(fused, monkeypatch, seed, has_elements):
    if not has_elements:
        for module in (facts, runs, steps):
            monkeypatch.setattr(module, "MOST_ELEMENTS", 0)
        monkeypatch.setattr(steps, "_known", steps.RecentlyUsed(2**11))
    choice = random.Random(seed)
    torch.manual_seed(seed)
    expected = [torch.randint(low, high, (4, 4)) for low, high in ((0, 9), (-30, 200), (0, 2))]
    actual = [each.to("tpu") for each in expected]
    for expression in choice.sample(EXPRESSIONS, len(EXPRESSIONS)):
        first, second = (choice.randrange(len(expected)) for _ in "ab")
        for values in (expected, actual):
            names = {"a": values[first], "b": values[second], "torch": torch, "F": functional}
            values.append(eval(expression, names))
    with reading_from_the_device():
        torch.testing.assert_close([each.cpu() for each in actual], expected)
    assert not deferfuse.stats().fallbacks


def test_floats_that_the_device_rounds_otherwise_raise_nothing(mode):
    x = torch.arange(1, 200, device="tpu").float()
    mask, counts = x.log().exp() >= x, x.log().exp().long()
    on_cpu, chosen = x.cpu(), mask.cpu()
    assert torch.equal(x[mask].cpu(), on_cpu[chosen])
    assert torch.equal(x.repeat_interleave(counts).cpu(), on_cpu.repeat_interleave(counts.cpu()))
    source = torch.zeros(int(chosen.sum()), device="tpu")
    assert torch.equal(x.masked_scatter(mask, source).cpu(), on_cpu.masked_fill(chosen, 0))


@pytest.mark.parametrize("pad", [(0, 1), (2, -1, -1, 1), (-3, 2), (2, -3), (-1, -1, 0, 0)])
def test_the_host_pads_as_the_cpu_does(fused, pad):
    x = torch.arange(6).reshape(2, 3)
    for value in (0, -100, 2.7):
        found = functional.pad(x.to("tpu"), pad, value=value)
        assert torch.equal(found.cpu(), functional.pad(x, pad, value=value))
    assert not deferfuse.stats().launches


def test_the_median_of_nothing_is_no_index(mode):
    nothing = torch.zeros(0).to("tpu").long()
    with pytest.raises(IndexError):
        torch.ones(3).to("tpu")[nothing.median()[None]].cpu()
