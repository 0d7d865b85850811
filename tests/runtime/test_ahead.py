"""A region that repeats is launched before it is recorded, which changes no value."""

import itertools
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.graph.region import pack, unpack
from deferfuse.runtime.ahead import trends
from deferfuse.runtime.runtime import runtime
from tests.support import (
    assert_matches_cpu,
    forget_history,
    forget_recipes,
    overlapping_everything,
    without_guesses_or_replays,
)

WARM, STEPS = 5, 8


@pytest.fixture(autouse=True)
def overlapping(fused):
    with overlapping_everything():
        yield


def loop(kind, device, dropout=0.0):
    """Each item is what one step read."""
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 6))
    model.to(device)
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(200, 6).to(device)
    carried = data[:4].clone()
    for turn in itertools.count():
        if kind == "slices":
            batch = data[turn : turn + 4]
        elif kind == "decoding":
            batch = carried
        else:
            batch = torch.randn(40 + turn * turn * 7 % 23 if kind == "padded" else 4, 6).to(device)
        with torch.set_grad_enabled(kind not in ("inference", "decoding")):
            carried = model(batch)
            loss = carried.square().mean()
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


def take(steps, count):
    return list(itertools.islice(steps, count))


def wait_for_the_guess():
    pause = threading.Event()
    for _ in range(5000):
        if runtime._launcher._ahead is not None:
            return
        pause.wait(0.002)
    raise AssertionError("Nothing was launched ahead.")


@pytest.mark.parametrize("kind", ["training", "inference", "decoding", "slices", "padded"])
def test_every_steady_step_is_guessed_and_gives_the_cpus_values(kind):
    def program(device):
        steps = loop(kind, device)
        losses, before = take(steps, 3 * WARM), deferfuse.stats()
        losses += take(steps, STEPS)
        if device == "tpu":
            after = deferfuse.stats()
            assert (after.guesses - before.guesses, after.misses - before.misses) == (STEPS, 0)
            assert after.compiles == before.compiles
        return torch.tensor(losses)

    assert_matches_cpu(program)


def test_decoding_is_guessed_though_each_prompt_starts_elsewhere():
    table = torch.arange(100.0).to("tpu")

    def generate(start):
        assert table.neg().sum().item() == -4950
        return [(table[start + at] * 2).sin().asin().item() for at in range(12)]

    for start in (3, 40, 11, 70, 5):
        before = deferfuse.stats()
        expected = (torch.arange(start, start + 12.0) * 2).sin().asin()
        torch.testing.assert_close(torch.tensor(generate(start)), expected, atol=1e-4, rtol=0)
    after = deferfuse.stats()
    assert after.guesses - before.guesses >= 10 and after.misses == before.misses


def test_one_seed_gives_the_same_bits_with_guesses_and_without():
    def losses():
        forget_history(), forget_recipes(), torch.manual_seed(3)
        return take(loop("training", "tpu", dropout=0.5), 12)

    guessed, before = losses(), deferfuse.stats()
    with without_guesses_or_replays():
        assert losses() == guessed
    after = deferfuse.stats()
    assert after.guesses == before.guesses > 0 == after.misses and after.compiles == before.compiles


def scaled(weight, batch, factor=2.0, in_the_middle=lambda: None):
    hidden = batch.to(weight.device) @ weight
    in_the_middle()
    return (hidden * factor).sum().item()


@pytest.fixture
def weight():
    """`scaled` is being launched ahead with it."""
    weight = torch.ones(3, 3).to("tpu")
    for _ in range(2 * WARM):
        scaled(weight, torch.ones(2, 3))
    deferfuse.reset_stats()
    return weight


def test_the_launch_is_made_before_the_cut_and_not_again(weight):
    with mock.patch.object(
        Executable, "launch", autospec=True, side_effect=Executable.launch
    ) as spy:
        assert scaled(weight, torch.full((2, 3), 2.0), in_the_middle=wait_for_the_guess) == 72
    assert spy.call_count == deferfuse.stats().launches == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weight: {"factor": 3.0}, 54),
        (lambda weight: {"weight": weight * 0}, 0),
        (lambda weight: {"in_the_middle": lambda: (wait_for_the_guess(), weight.neg_())}, 36),
    ],
)
def test_a_wrong_guess_costs_no_value(weight, change, expected):
    arguments = {"weight": weight, "in_the_middle": wait_for_the_guess} | change(weight)
    assert scaled(batch=torch.ones(2, 3), **arguments) == expected
    assert deferfuse.stats().misses == 1 and runtime._launcher._ahead is None


def test_guessing_stops_where_it_misses_and_then_resumes(weight):
    for turn in range(40):
        assert scaled(weight, torch.ones(2, 3), float(turn * turn)) == 18 * turn * turn
    assert (misses := deferfuse.stats().misses) == deferfuse.stats().guesses <= 2
    for _ in range(4 * WARM):
        scaled(weight, torch.ones(2, 3))
    assert deferfuse.stats().guesses > misses == deferfuse.stats().misses


def test_a_loop_that_has_ended_launches_nothing_more(weight):
    scaled(weight, torch.ones(2, 3))
    torch.tpu.synchronize()
    assert deferfuse.stats().guesses == deferfuse.stats().launches == 1
    assert runtime._launcher._ahead is None


def test_emptying_the_cache_frees_a_guess(weight):
    batch = torch.ones(2, 3).to("tpu")
    wait_for_the_guess()
    torch.tpu.empty_cache()
    assert runtime._launcher._ahead is None and scaled(weight, batch) == 36


def test_no_guess_starts_before_a_stopwatch_that_follows_the_upload(weight):
    for _ in range(3):
        before, batch = deferfuse.stats().guesses, torch.ones(2, 3).to("tpu")
        torch.tpu.synchronize()
        early = deferfuse.stats().guesses
        assert scaled(weight, batch) == 36
    assert before == early == deferfuse.stats().guesses - 1


def test_a_bad_batch_that_was_launched_ahead_raises_at_its_call():
    table = torch.arange(8.0).view(4, 2).to("tpu")

    def look_up(index):
        indices, scale = torch.tensor([index]).to("tpu"), table * 2
        return functional.embedding(indices, scale).sum().item()

    assert [look_up(turn % 4) for turn in range(8)] == [2, 10, 18, 26] * 2
    with pytest.raises(IndexError):
        look_up(2**40)
    assert look_up(1) == 10 and deferfuse.stats().guesses > 0


def test_a_guess_that_the_device_refuses_is_launched_at_its_cut(weight):
    launch, refused = Executable.launch, threading.Event()

    def refusing_once(*arguments):
        if not refused.is_set():
            refused.set()
            raise buffers.DeviceError("RESOURCE_EXHAUSTED")
        launch(*arguments)

    with mock.patch.object(Executable, "launch", refusing_once):
        assert scaled(weight, torch.ones(2, 3), in_the_middle=lambda: refused.wait(10)) == 36
    assert refused.is_set()


def test_no_guess_takes_the_last_of_the_memory(weight, monkeypatch):
    monkeypatch.setattr("deferfuse.runtime.launcher._LARGE_BYTES", 0)
    monkeypatch.setattr("deferfuse.runtime.launcher._ROOM_TO_GUESS", client.total_memory())
    tried, start = threading.Event(), runtime._launcher.start_ahead
    monkeypatch.setattr(runtime._launcher, "start_ahead", lambda guess: (start(guess), tried.set()))

    def look():
        assert tried.wait(10) and runtime._launcher._ahead is None

    assert scaled(weight, torch.ones(2, 3), in_the_middle=look) == 36


def test_an_update_of_much_state_is_never_guessed():
    state, weight = torch.zeros(2**19).to("tpu"), torch.ones(2, 2).to("tpu")
    for turn in range(1, 10):
        assert state.add_((weight @ weight).sum())[0].item() == 8 * turn
    assert deferfuse.stats().guesses == 0


def test_a_cut_returns_and_a_read_waits_only_for_its_own_value():
    steps = loop("training", "tpu")
    take(steps, WARM)
    torch.tpu.synchronize()
    launch, may_go_on, threads = Executable.launch, threading.Event(), []

    def slow_to_update(executable, *arguments):
        if not executable._may_repeat:
            threads.append(threading.current_thread().name)
            assert may_go_on.wait(20)
        launch(executable, *arguments)

    with mock.patch.object(Executable, "launch", slow_to_update):
        try:
            assert next(steps) > 0
            assert torch.ones(3).to("tpu").cpu().tolist() == [1, 1, 1]
            assert runtime._queue.launches
        finally:
            may_go_on.set()
        while runtime._queue.launches:
            threading.Event().wait(0.001)
    assert threads == ["deferfuse-launch"]


@pytest.mark.parametrize(
    ("names", "period"),
    [("a", 0), ("ab", 0), ("aa", 1), ("abab", 2), ("abbbcabb", 5), ("xyzabb", 1)],
)
def test_the_period_is_that_of_the_longest_tail(names, period):
    assert trends.period_of(names) == period


def test_a_word_stays_grows_or_follows_a_length():
    rounds = [pack([7, turn * 3, 2 * length + 1]) for turn, length in enumerate([5, 9, 6])]
    lengths = [(4, 5), (4, 9), (4, 6)]
    assert unpack(trends.continued(rounds, lengths, (4, 20))) == [7, 9, 41]
    assert trends.continued([pack([1]), pack([2]), pack([50])], lengths, (4, 20)) is None
