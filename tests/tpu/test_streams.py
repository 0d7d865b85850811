"""Streams, events, and copies that do not block."""

import threading
import time

import pytest
import torch
from torch.nn import functional

import deferfuse
from deferfuse.runtime.compiling import building
from tests.support import assert_matches_cpu, on_device, on_device_only


@pytest.fixture
def slow():
    """Starts work that keeps the device busy for far longer than a few calls take."""
    is_cpu = torch.tpu.get_device_properties().platform == "cpu"
    size, rounds = (1024, 8) if is_cpu else (16384, 32)
    identity = torch.eye(size).to("tpu")

    def work():
        result = identity
        for _ in range(rounds):
            # On the CPU platform, a product by itself would run on this thread.
            result = (result @ identity).abs()
        return result[0, :1024] + 1

    work().cpu()
    deferfuse.reset_stats()
    return work


def poll(subject):
    deadline = time.monotonic() + 120
    while not subject.query():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_both_interfaces_share_the_current_stream_of_each_thread():
    default, side, plain = torch.tpu.default_stream(), torch.tpu.Stream(priority=-1), torch.Stream()
    assert len({default, side, plain, torch.tpu.current_stream()}) == 3 and side != "side"
    with torch.tpu.stream(side), torch.tpu.stream(None):
        assert torch.accelerator.current_stream() == side == torch.tpu.current_stream()
        assert torch.tpu.current_stream().priority == -1
        with plain:
            assert torch.tpu.current_stream() == plain
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.tpu.current_stream()))
        thread.start()
        thread.join()
        assert seen == [default] and torch.tpu.current_stream() == side
    assert torch.tpu.current_stream() == default


def test_waiting_between_streams_cuts_nothing(fused):
    x, main, side = on_device(8), torch.tpu.current_stream(), torch.tpu.Stream()
    doubled = x * 2
    side.wait_stream(main)
    with torch.tpu.stream(side):
        result = doubled + 1
        doubled.record_stream(side)
        event = side.record_event()
    main.wait_event(event)
    event.wait()
    torch.testing.assert_close((result * 3).cpu(), (x.cpu() * 2 + 1) * 3)
    assert deferfuse.stats().launches == 1


@pytest.mark.parametrize("make", [torch.tpu.Event, torch.Event])
def test_polling_does_not_block_and_comes_true(make, mode, slow):
    event = make()
    assert event.query()
    # On a busy machine the device may finish before this thread runs again, but not every time.
    for _ in range(5):
        result = slow()
        event.record()
        if not (was_done := event.query()):
            break
    assert was_done == (mode is torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING)
    poll(event)
    assert torch.tpu.current_stream().query() and result[0].item() == 2


def test_polling_does_not_wait_for_the_compiler_and_hears_of_its_failure(fused, monkeypatch):
    opened = threading.Event()

    def refuse(program):
        opened.wait(60)
        raise deferfuse.CompileError("refused")

    x = on_device(17)
    with monkeypatch.context() as patch:
        patch.setattr(building, "build", refuse)
        result = x.sinh() - 1
        event = torch.tpu.current_stream().record_event()
        assert not event.query()
        opened.set()
        with pytest.raises(deferfuse.CompileError, match="refused"):
            poll(event)
    torch.testing.assert_close(result.cpu(), x.cpu().sinh() - 1)


def test_an_event_waits_for_nothing_later(fused, slow):
    stream = torch.tpu.current_stream()
    early = on_device(8).fill_(1)
    early.cpu()
    first = stream.record_event()
    late = slow()
    second = stream.record_event()
    assert not second.query()
    pending = late * 2
    first.synchronize()
    assert first.query() and not second.query()
    second.synchronize()
    assert deferfuse.stats().pending_ops == 1 and pending[0].item() == 4


def test_an_event_whose_results_are_gone_is_not_held_up_by_later_work(fused, slow):
    stream = torch.tpu.current_stream()
    on_device(8).neg().cpu()
    torch.tpu.synchronize()
    idle = stream.record_event()
    result = slow()
    assert not stream.query() and idle.query() and result[0].item() == 2


@pytest.mark.parametrize("make", [torch.tpu.Event, torch.Event])
def test_elapsed_time_is_the_devices(make, fused, slow):
    start, end = make(enable_timing=True), make(enable_timing=True)
    began = time.perf_counter()
    start.record()
    result = slow()
    end.record()
    recorded = time.perf_counter()
    assert not end.query()
    result.cpu()
    done = time.perf_counter()
    time.sleep(0.3)
    end.synchronize()
    assert recorded - began < start.elapsed_time(end) / 1000 < done - began + 0.2


def test_misuse_is_refused():
    timed, untimed, stream = torch.tpu.Event(True), torch.tpu.Event(), torch.tpu.Stream()
    with pytest.raises(ValueError, match="recorded"):
        timed.elapsed_time(torch.tpu.Event(True))
    timed.record(), untimed.record()
    with pytest.raises(ValueError, match="enable_timing"):
        timed.elapsed_time(untimed)
    with pytest.raises(ValueError, match="sparse"):
        torch.tpu.Stream(pinned="vector")
    with pytest.raises(ValueError, match="tpu:1"):
        torch.tpu.Stream(1)
    with pytest.raises(ValueError, match="tpu stream"):
        torch.tpu.stream(torch.Stream("cpu"))
    for method in (stream.wait_event, stream.wait_stream, timed.record, timed.elapsed_time):
        with pytest.raises(TypeError, match="str"):
            method("it")


@pytest.mark.parametrize("pin", ["sparse", "dense"])
def test_a_pinned_stream_gives_the_usual_results(pin, fused):
    def program(device):
        table = torch.randn(9, 4).to(device).requires_grad_()
        with torch.tpu.Stream(pinned=pin):
            rows = functional.embedding(torch.tensor([1, 3, 1]).to(device), table)
        return rows, torch.autograd.grad(rows.square().sum(), table)

    assert_matches_cpu(program)


def test_the_tpu_compiler_offloads_a_sparse_streams_ops_and_their_gradients(fused):
    pytest.importorskip("libtpu")
    table, indices = on_device(1024, 128).requires_grad_(), torch.randint(1024, (256,)).to("tpu")
    unpinned = functional.embedding(indices, table.detach())
    with torch.tpu.Stream(pinned="sparse") as stream:
        rows = functional.embedding(indices, table)
    assert stream.is_sparse and not stream.is_dense
    rows.backward(on_device(256, 128))
    assert "sparsecore" not in deferfuse.compile_for("v6e", unpinned).hlo
    for result in (rows, table.grad):
        assert "sparsecore" in deferfuse.compile_for("v6e", result).hlo


def test_what_the_sparse_cores_refuse_stays_on_the_dense_one(fused):
    pytest.importorskip("libtpu")
    table, rows, wide = on_device(64, 128), on_device(16, 128), on_device(16, 1024)
    indices = torch.arange(16).to("tpu")
    with torch.tpu.Stream(pinned="sparse"):
        results = [
            table.index_put((indices,), rows),
            table.long().index_add(0, indices, rows.long()),
            wide.index_add(0, indices, wide),
            table[indices[:3]],
        ]
    report = deferfuse.compile_for("v6e", *results)
    assert "sparseoffload" in report.stablehlo and "sparsecore" not in report.hlo


def finish_by_reading(event):
    on_device(1).item()


@pytest.mark.parametrize(
    "finish",
    [torch.tpu.Event.synchronize, poll, finish_by_reading, lambda _: torch.tpu.synchronize()],
)
def test_copies_in_both_directions_overlap_with_compute(finish, fused, slow):
    target, batch = torch.zeros(2, 1024, pin_memory=True), torch.ones(8).pin_memory()
    result = slow()
    target[0].copy_(result, non_blocking=True)
    target[1].copy_(result.add_(1), non_blocking=True)
    copied = torch.tpu.current_stream().record_event()
    sent = batch.to("tpu", non_blocking=True)
    assert not copied.query()
    finish(copied)
    assert type(target) is torch.Tensor and target[:, :2].tolist() == [[2, 1], [3, 2]]
    assert sent.cpu().equal(batch)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.tolist(),
        lambda y: y[1:].numpy().tolist(),
        lambda y: torch.cat([y, y]).tolist(),
        lambda y: y.to("tpu", non_blocking=True).tolist(),
        repr,
        lambda y: torch.Tensor(y).tolist(),
        lambda y: y.as_subclass(torch.Tensor).tolist(),
        lambda y: (setattr(other := torch.zeros(3), "data", y), other.tolist())[1],
    ],
)
def test_using_a_copy_early_waits_for_it(use, fused):
    result = (torch.arange(3.0, device="tpu") + 5).to("cpu", non_blocking=True)
    assert result.shape == (3,) and use(result) == use(torch.arange(3.0) + 5)


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda part: (part * 1).tolist()])
def test_an_older_view_of_a_copys_target_waits_for_it(read, fused):
    target = torch.zeros(3, pin_memory=True)
    part = target[1:]
    target.copy_(torch.arange(3.0, device="tpu") + 5, non_blocking=True)
    assert read(part) == [6, 7]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_copy_to_memory_that_numpy_shares_blocks(pinned, fused):
    target = torch.zeros(3, pin_memory=pinned)
    memory = target.numpy()
    target.copy_(torch.arange(3.0, device="tpu") + 5, non_blocking=True)
    assert memory.tolist() == [5, 6, 7]


def test_a_copy_of_a_failed_value_raises(fused):
    result = on_device(4)[on_device_only(9)].to("cpu", non_blocking=True)
    with pytest.raises(IndexError, match=r"test_streams\.py"):
        torch.tpu.synchronize()
    assert result.isnan().all()
