"""Each thread's regions are its own, and the tensors are everybody's."""

import contextlib
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deferfuse
from deferfuse.frontends.device import threads
from deferfuse.runtime.compiling import building
from tests.conftest import MODES
from tests.support import assert_matches_cpu, on_device, on_device_only, run_python

THREADS, STEPS = 8, 60


@pytest.fixture(autouse=True)
def fused_everywhere(monkeypatch):
    monkeypatch.setattr(torch.tpu, "eager_mode", MODES["fused"])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def others():
    """Three threads. Each runs a function to its end, so a test chooses the interleaving."""
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in pools]


def side_by_side(make_step, device):
    """What each thread's steps gave, and the compiles in their last third."""
    late = []
    barrier = threading.Barrier(THREADS, lambda: late.append(deferfuse.stats().compiles), 120)

    def work(number):
        step, results = make_step(number, device), []
        for index in range(STEPS):
            if index in (0, STEPS * 2 // 3):
                barrier.wait()
            results.append(step())
        return torch.tensor([float(each) for each in results])

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work, range(THREADS)))
    return results, deferfuse.stats().compiles - late[-1]


def assert_settles(make_step):
    expected, _ = side_by_side(make_step, "cpu")
    actual, late_compiles = side_by_side(make_step, "tpu")
    torch.testing.assert_close(actual, expected)
    assert late_compiles == 0
    assert deferfuse.stats().launches >= THREADS * STEPS and not deferfuse.stats().fallbacks


def inference(weights, finish=float):
    def make_step(number, device):
        generator, weight = torch.Generator().manual_seed(number), weights[device]

        @torch.inference_mode()
        def step():
            hidden = torch.randn(2, 4, generator=generator).to(device)
            for _ in range(3):
                hidden = (hidden @ weight).tanh()
            return finish(hidden.sum())

        return step

    return make_step


def training(on_autograds_thread=False):
    def make_step(number, device):
        generator = torch.Generator().manual_seed(number)
        weight = torch.randn(4, 4, generator=generator).to(device).requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def step():
            optimizer.zero_grad()
            loss = (torch.randn(2, 4, generator=generator).to(device) @ weight).tanh().sum()
            with torch.autograd.set_multithreading_enabled(on_autograds_thread):
                loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return make_step


@pytest.fixture
def weights():
    weight = torch.randn(4, 4)
    return {"cpu": weight, "tpu": weight.to("tpu")}


@pytest.mark.parametrize("name", ["fused", "strict"])
def test_threads_that_infer_with_shared_weights_share_executables(name, weights):
    torch.tpu.eager_mode = MODES[name]
    assert_settles(inference(weights))
    assert deferfuse.stats().compiles <= (1 if name == "fused" else 3)


@pytest.mark.parametrize(
    ("name", "on_autograds_thread"), [("fused", False), ("fused", True), ("strict", False)]
)
def test_threads_that_train_a_model_each_share_executables(name, on_autograds_thread):
    torch.tpu.eager_mode = MODES[name]
    assert_settles(training(on_autograds_thread))
    assert name == "strict" or deferfuse.stats().launches == THREADS * STEPS


@pytest.mark.long
def test_threads_that_synchronize_at_each_step_leave_each_other_whole(weights):
    def finish(result):
        if result.is_tpu:
            torch.tpu.synchronize()
        return result

    assert_settles(inference(weights, finish))


@pytest.mark.long
def test_a_loop_is_found_while_others_read_its_weights(weights):
    def make_step(number, device):
        def step():
            hidden = torch.full((2, 4), float(number)).to(device)
            for _ in range(200):
                hidden = (hidden @ weights[device]).sigmoid()
            return hidden.sum().item()

        return step

    assert_settles(make_step)
    assert deferfuse.stats().compiles <= 4


def test_a_read_launches_another_threads_ops_only_as_far_as_its_own(others):
    x, pending = on_device(5), []
    for ahead in (1, 3, 2):
        pending += [others[0](lambda: (x * 2).sin()) for _ in range(ahead)]
        torch.testing.assert_close(pending.pop(0).cpu(), (x.cpu() * 2).sin())
        assert deferfuse.stats().pending_ops == 2 * len(pending)
    assert deferfuse.stats().compiles <= 1 and deferfuse.stats().launches == 3
    assert "sine" in deferfuse.stablehlo(pending[0])


def test_what_follows_a_handed_over_value_keeps_its_operands(others):
    def program(device):
        table, late = torch.arange(12.0).to(device), torch.ones(2).to(device)
        index = torch.tensor([1, 0]).to(device)

        def produce():
            gone = table[1:3][index] * 3
            early = gone + 1
            table.mul_(2)
            return early, (gone + table[4:6] * 5)[index] - late

        early, rest = others[0](produce)
        used = others[1](torch.neg, early)
        late.add_(7)
        return late.cpu(), used, rest, table

    assert_matches_cpu(program)


@pytest.mark.long
def test_compiled_graphs_on_both_sides_of_a_handed_over_value(others):
    def function(x, index):
        return (x[1:].sin() * 3)[index], x.cos()

    def program(device):
        call = torch.compile(function, backend="tpu") if device == "tpu" else function
        x, index = torch.arange(6.0).to(device), torch.tensor([4, 0]).to(device)

        def produce():
            early, gone = call(x + 1, index)
            return early, call(gone * 2, index)

        early, rest = others[0](produce)
        seen = early.cpu()
        assert device == "cpu" or deferfuse.stats().pending_ops == 2
        return seen, rest

    assert_matches_cpu(program)


def test_an_update_in_place_spares_the_value_that_other_threads_have_read(others):
    weight = on_device(6)
    old, before = weight.cpu(), torch.tpu.memory_allocated()
    results = [other(torch.neg, weight) for other in others]
    torch.testing.assert_close(weight.add_(1).cpu(), old + 1)
    while results:
        torch.testing.assert_close(results.pop().cpu(), -old)
    assert torch.tpu.memory_allocated() == before


def test_a_bad_index_fails_only_what_depends_on_it(others):
    table, index = on_device(3), on_device_only(5)
    good, bad = others[0](lambda: (-table, table[index]))
    torch.testing.assert_close(good.cpu(), -table.cpu())
    with pytest.raises(IndexError, match=r"test_threads\.py"):
        others[1](torch.neg, bad).cpu()


def test_an_error_is_raised_on_its_own_thread_alone(others):
    table, total = on_device(3), on_device(1)
    expected = total.cpu()
    _bad = others[0](lambda: table[on_device_only(5)])
    others[1](lambda: (table.neg().mul_(2).cpu(), torch.tpu.synchronize()))
    with pytest.raises(IndexError):
        others[0](total.add_, 1)
    torch.testing.assert_close(total.cpu(), expected)


def test_another_threads_bad_value_leaves_a_tensor_as_it_was(others):
    total = on_device(1)
    expected, bad = total.cpu(), others[0](lambda: on_device(3)[on_device_only(5)])
    with pytest.raises(IndexError):
        others[1](lambda: total.add_(bad).cpu())
    torch.testing.assert_close(total.cpu(), expected)
    with pytest.raises(IndexError):
        others[0](torch.tpu.synchronize)


def test_a_compile_holds_up_no_other_threads_upload_or_read(others, monkeypatch):
    build, began, may_end = building.build, threading.Event(), threading.Event()
    monkeypatch.setattr(
        building, "build", lambda each: began.set() or (may_end.wait(60) and build(each))
    )
    ready = on_device(3)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lambda: on_device(37).erfinv().cpu())
        try:
            began.wait(60)
            assert others[0](lambda: ready.cpu().shape + on_device(2).cpu().shape) == (3, 2)
            assert not slow.done()
        finally:
            may_end.set()


def test_threads_take_turns_with_the_generator(others):
    torch.manual_seed(3)
    alone = [torch.rand(4, device="tpu").cpu() for _ in others]
    torch.manual_seed(3)
    drawn = [other(lambda: torch.rand(4, device="tpu")) for other in others]
    torch.testing.assert_close([each.cpu() for each in drawn[::-1]], alone[::-1])


@pytest.mark.parametrize(
    "finish", [torch.tpu.synchronize, lambda: torch.tpu.Event(enable_timing=True).record()]
)
def test_synchronizing_and_timing_cover_idle_threads(others, finish):
    x = on_device(6)
    others[0](lambda: x.neg().cpu())
    results = [other(torch.neg, x) for other in others]
    finish()
    assert (deferfuse.stats().pending_ops, deferfuse.stats().launches) == (0, 1 + len(results))


def test_an_event_launches_what_its_thread_recorded_before_it(others):
    x = on_device(6)
    kept = others[0](lambda: (-x, torch.tpu.current_stream().record_event(), x.abs()))
    kept[1].synchronize()
    assert (deferfuse.stats().pending_ops, deferfuse.stats().launches) == (1, 1)


def test_threads_that_end_with_pending_ops_pass_their_tape_on():
    x, results, before = on_device(6), [], len(threads.counts())
    for _ in range(40):
        thread = threading.Thread(target=lambda: results.append(-x))
        thread.start()
        thread.join()
        time.sleep(0.002)  # a thread ends a moment after `join` returns
    assert len(threads.counts()) < before + 20
    torch.testing.assert_close([each.cpu() for each in results], [-x.cpu()] * 40)
    assert deferfuse.stats().compiles <= 1 and deferfuse.stats().launches == 40


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_any_interleaving_of_reads_and_writes_gives_the_cpus_values(others, seed):
    def program(device):
        chance, seen = random.Random(seed), []
        piles = [[torch.randn(6).to(device) for _ in range(4)] for _ in others]

        def act(own, pile):
            at, first, second = chance.randrange(4), chance.choice(own), chance.choice(pile)
            start, number = chance.randrange(4), chance.random()
            match chance.randrange(12):
                case 0:
                    seen.append(second.to("cpu", copy=True))
                case 1:
                    second.copy_(torch.full((6,), number))
                case 2 | 3:
                    second.sub_(first.sin(), alpha=number)
                case 4:
                    second[start : start + 2] = first[:2] * number
                case 5:
                    own[at] = second[first.argsort()]
                case 6:
                    torch._foreach_mul_(pile, number)
                case _:
                    own[at] = (first + second * number).cos()

        for _ in range(250):
            thread = chance.randrange(3)
            pile = chance.choice(piles) if chance.random() < 0.25 else piles[thread]
            others[thread](act, piles[thread], pile)
        return seen, piles

    before = torch.tpu.memory_allocated()
    assert_matches_cpu(program)
    torch.tpu.synchronize()
    assert torch.tpu.memory_allocated() == before


@pytest.mark.long
def test_racing_updates_of_one_tensor_are_all_counted(mode):
    total = torch.zeros(3).to("tpu")

    def work(_):
        with torch.tpu.set_eager_mode(mode):
            return [total.add_(1).min().item() for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        assert all(seen == sorted(set(seen)) for seen in pool.map(work, range(4)))
    assert total.tolist() == [200] * 3


@pytest.mark.long
def test_a_process_ends_cleanly_as_its_threads_do():
    code = """
        import threading, torch, deferfuse
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        x, kept = torch.ones(2).to("tpu"), []
        print(x.sum().item())
        for _ in range(8):
            threading.Thread(target=lambda: kept.append(x + 1)).start()
    """
    assert run_python(code).output == "2.0\n"
