"""A backward pass that has been seen is replayed, unless something would notice."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import deferfuse
from deferfuse.record.backward import replays
from tests.fuzzing import repeats
from tests.fuzzing.running import check_repeats
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")

# Its plans are made in the first pass, and it is learnt in the second.
LEARNING = 2


@pytest.fixture(autouse=True)
def nothing_known():
    replays.__init__()


def leaves(device, *shapes):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def passes(loss_of, *shapes, count=5, keeps_gradients=False):
    """A program that gives the gradients of each pass."""

    def program(device):
        weights, found = leaves(device, *shapes), []
        for turn in range(count):
            loss_of(turn, *weights).backward()
            found.append([each.grad.cpu().clone() for each in weights])
            for each in () if keeps_gradients else weights:
                each.grad = None
        return found

    return program


@pytest.mark.parametrize("way", ["device", "block"])
def test_a_replayed_step_is_the_same_executable(way):
    device, scope = (
        ("tpu", contextlib.nullcontext) if way == "device" else ("cpu", deferfuse.defer_and_fuse)
    )

    def train(device, scope):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9)).to(device)
        optimizer, compiles = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(6):
            tokens = torch.randint(9, (5,)).to(device)
            with scope():
                functional.cross_entropy(model(tokens), tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
            compiles.append(deferfuse.stats().compiles)
        return [each.detach().cpu() for each in model.parameters()], compiles

    weights, compiles = train(device, scope)
    torch.testing.assert_close(weights, train("cpu", contextlib.nullcontext)[0])
    counts = deferfuse.stats()
    assert counts.replays == 6 - LEARNING and len(set(compiles[1:])) == 1 and not counts.fallbacks


REPLAYED = {
    "gradients that share a storage": lambda turn, a, b: torch.cat([a, b]).sin().sum(),
    "one gradient for two leaves": lambda turn, a, b: (a + b).cos().sum(),
    "a broadcast": lambda turn, a, b: (a[:1] * b).sum(),
    "a write to a view": lambda turn, a, b: (y := a * 2, y[1:].mul_(b[1:]))[0].sum(),
    "complex numbers": lambda turn, a, b: (torch.complex(a, b).conj() ** 2).abs().sum(),
}


@pytest.mark.parametrize("keeps_gradients", [False, True])
@pytest.mark.parametrize("name", REPLAYED)
def test_a_graph_is_replayed(name, keeps_gradients):
    assert_matches_cpu(passes(REPLAYED[name], (3, 2), (3, 2), keeps_gradients=keeps_gradients))
    assert deferfuse.stats().replays == 5 - LEARNING - keeps_gradients


def test_a_saved_slice_may_move():
    def program(device):
        data = torch.randn(20, 2).to(device)
        return passes(lambda at, a: (data[at : at + 3] * a * data[at + 1 : at + 4]).sum(), (3, 2))(
            device
        )

    assert_matches_cpu(program)
    assert deferfuse.stats().replays == 5 - LEARNING - 1  # the engine shows that it may


SCATTERS = {
    "slice": lambda base, part: base.slice_scatter(part, 0, 1, 3),
    "as_strided": lambda base, part: base.as_strided_scatter(part, (2,), (1,), 1),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_formula_that_goes_by_its_gradients_own_offset_is_not_moved(name):
    def program(device):
        seeds, found = torch.randn(6, 4).to(device), []
        weights = leaves(device, (4,), (2,))
        for seed in seeds:
            SCATTERS[name](*(each.sin() for each in weights)).backward(seed)
            for each in weights:
                found.append(each.grad.cpu())
                each.grad = None
        return found

    assert_matches_cpu(program)


def test_a_block_adds_to_a_single_number_in_a_flat_gradient():
    flat, (vector, number) = torch.zeros(5), leaves("cpu", (4,), ())
    vector.grad, number.grad = flat[:4], flat[4]
    for _ in range(5):
        flat.zero_()
        with deferfuse.defer_and_fuse():
            (vector * number).sum().backward()
        torch.testing.assert_close(flat, torch.cat([number.expand(4), vector.sum()[None]]).detach())


def late(turn, usual, other):
    return other if turn == 4 else usual


OTHER_GRAPHS = {
    "a factor": lambda turn, a: (a * late(turn, 2.0, 3.0)).sum(),
    "a scalar": lambda turn, a: functional.leaky_relu(a, late(turn, 0.1, 0.2)).sum(),
    "a CPU tensor": lambda turn, a: (a * torch.tensor(late(turn, 2.0, 3.0))).sum(),
    "an axis": lambda turn, a: a.softmax(late(turn, 0, 1))[0, 0],
    "a position": lambda turn, a: a[late(turn, 0, 1)].sum(),
    "strides": lambda turn, a: (a * late(turn, a.detach(), a.detach().T)).sum(),
    "a distance": lambda turn, a: (a[0] * a.detach()[0] * a.detach()[late(turn, 1, 2)]).sum(),
    "an operand": lambda turn, a: ((y := a.sin()) * late(turn, y, a.detach().cos())).sum(),
    "a dtype": lambda turn, a: a.to(late(turn, torch.float64, torch.float16)).mul(0.1).sum(),
}


@pytest.mark.parametrize("name", OTHER_GRAPHS)
def test_another_graph_is_not_taken_for_it(name):
    assert_matches_cpu(passes(OTHER_GRAPHS[name], (3, 3)))
    assert deferfuse.stats().replays == 4 - LEARNING


def test_a_formula_that_reads_a_value_is_never_replayed():
    def loss_of(turn, a):
        mask = (torch.arange(4) <= turn % 3).to(a.device)
        return (a * mask).cumprod(0).sum() + a.masked_select(mask.roll(1)).sum()

    assert_matches_cpu(passes(loss_of, (4,), count=12))


@pytest.mark.parametrize("name", repeats.CHANGES)
@pytest.mark.long
def test_each_change_to_a_steady_loop(name):
    job = repeats.Job("training", ["in a view"], "AdamW", torch.float64, 1, False, [(name, False)])
    check_repeats(0, "fused", job)
    assert deferfuse.stats().replays and deferfuse.stats().guesses


def test_hooks_custom_functions_and_errors_are_the_engines():
    names = ["a weight's hook", "a hook after the sum", "an activation's hook", "a custom function"]
    names = ["a modified tensor", "a freed graph", "a kept graph", "anomaly mode", *names[::-1]]
    changes = [(name, False) for name in names]
    check_repeats(
        6, "fused", repeats.Job("training", ["linear"], "SGD", torch.float64, 1, False, changes)
    )
    assert deferfuse.stats().replays


def steady(loss_of):
    for _ in range(LEARNING + 2):
        loss_of().backward()
    assert deferfuse.stats().replays


def test_a_replay_frees_the_graph_and_counts_as_a_write_to_the_gradient():
    (weight,) = leaves("tpu", (3,))
    steady(lambda: weight.exp().sum())
    version, gradient, loss = weight.grad._version, weight.grad, weight.exp().sum()
    loss.backward()
    assert weight.grad is gradient and gradient._version == version + 1
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert deferfuse.stats().replays == 2


def test_an_index_that_was_changed_behind_autograds_back_is_checked():
    (weight,), index = leaves("tpu", (3,)), torch.tensor([1]).to("tpu")
    steady(lambda: weight.gather(0, index).sum())
    loss = weight.gather(0, index).sum()
    index.data.add_(5)
    with pytest.raises(RuntimeError, match="out of bounds"):
        loss.backward()


@pytest.mark.parametrize("scope", [torch.profiler.profile, torch.autograd.set_detect_anomaly])
def test_what_watches_the_engine_gets_the_engine(scope):
    (weight,) = leaves("tpu", (3,))
    steady(lambda: weight.exp().sum())
    with scope() if scope is torch.profiler.profile else scope(True):
        weight.exp().sum().backward()
    assert deferfuse.stats().replays == 1


def test_threads_that_add_to_one_gradient_lose_nothing():
    weight = torch.ones(3).to("tpu").requires_grad_()

    def add():
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
            for _ in range(30):
                (weight * 2).sum().backward()
                torch.tpu.synchronize()

    threads = [threading.Thread(target=add) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert weight.grad.tolist() == [120] * 3
