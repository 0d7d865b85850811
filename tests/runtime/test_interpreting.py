"""On the CPU platform, ATen runs the regions whose compiles would not pay."""

import random

import pytest
import torch
import torch.nn.functional as F

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.ops import interpreting as interpreter
from deferfuse.runtime.floor.places import ADVANCE, ADVANCE_OF_ALL
from tests.runtime import restless_loops
from tests.runtime.test_floor import last_third, make_restless, path
from tests.support import assert_matches_cpu, interpreting

pytestmark = [
    pytest.mark.cpu_platform("ATen needs the host's memory"),
    pytest.mark.filterwarnings("ignore::deferfuse.RecompileWarning"),
    pytest.mark.usefixtures("fused"),
]


@pytest.fixture(autouse=True)
def as_by_default(only_executables_run, monkeypatch):
    monkeypatch.setattr(client.CPU, "interprets", True)
    monkeypatch.setattr(interpreter, "_is_runnable", {})


def views_and_writes(device):
    base = torch.arange(24.0).reshape(4, 6).to(device)
    before = base * 2
    base.t()[1:, ::2].add_(5)
    base[0] = base[1].view(torch.int32).bitwise_and(7)
    return base, before, torch.complex(base, before).conj().imag + 1


def training(device):
    layers = torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.MaxPool2d(2)
    model = torch.nn.Sequential(*layers, torch.nn.Flatten()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
    images, labels = torch.randn(4, 2, 6, 6).to(device), torch.tensor([0, 5, 11, 3]).to(device)
    for _ in range(2):
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return [*model.state_dict().values()]


@pytest.mark.parametrize("program", [views_and_writes, training])
def test_the_values_are_the_cpus_and_nothing_compiles(program):
    with interpreting() as refusals:
        assert_matches_cpu(program)
    assert deferfuse.stats().compiles == 0 and not refusals


def test_an_input_that_is_overwritten_keeps_its_old_value_for_others():
    x = torch.arange(4.0).to("tpu")
    with interpreting():
        copy = x.clone()
        torch.tpu.synchronize()
        x.mul_(2).add_(1)
        assert (x.tolist(), copy.tolist()) == ([1, 3, 5, 7], [0, 1, 2, 3])


def test_draws_are_those_of_the_device():
    def draws():
        torch.manual_seed(0)
        return F.dropout(torch.rand(64, device="tpu") + 1).cpu()

    with interpreting():
        interpreted = draws()
    assert torch.equal(interpreted, draws())


def test_new_paths_compile_nothing():
    x = make_restless()
    for number in range(40):
        torch.testing.assert_close(path(x, number * 4 + 2).cpu(), path(x.cpu(), number * 4 + 2))
    assert (deferfuse.stats().compiles, deferfuse.stats().launches) == (0, 40)


def test_a_path_that_stays_is_compiled():
    x = make_restless()
    for _ in range(20):
        path(x, 39).cpu()
    assert deferfuse.stats().compiles == 1


def test_a_bad_index_fails_only_what_depends_on_it():
    good, bad = torch.tensor([1.0]).to("tpu"), torch.tensor([999.0]).to("tpu")
    x = make_restless(lambda x: x.index_select(0, good.sin().long()))
    before = path(x, 11)
    after = before.index_select(0, bad.abs().long()).sin()
    with pytest.raises(IndexError, match=r"index_select at test_interpreting\.py"):
        torch.tpu.synchronize()
    torch.testing.assert_close(before.cpu(), path(x.cpu(), 11))
    with pytest.raises(IndexError):
        after.cpu()


def test_a_block_runs_so_too():
    chance, total, expected = random.Random(1), torch.ones(7), torch.ones(7)
    for number in (chance.randrange(4**5) for _ in range(3 * ADVANCE)):
        with deferfuse.defer_and_fuse():
            total.add_(path(total, number)).mul_(0.5)
        expected.add_(path(expected, number)).mul_(0.5)
    torch.testing.assert_close(total, expected)
    assert deferfuse.stats().compiles <= ADVANCE


def test_a_loop_over_shrinking_slices_compiles_nothing():
    def program(device):
        x = torch.randn(300).to(device)
        return torch.stack([(x[at] < x[at + 1 :]).sum() for at in range(300)])

    assert_matches_cpu(program)
    assert deferfuse.stats().compiles == 0


@pytest.mark.long
def test_a_model_whose_layers_are_dropped_stops_compiling():
    assert last_third(restless_loops.layer_drop).compiles <= 2


def test_a_lone_op_at_ever_new_sizes_stops_compiling():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        for size in range(2, 42):
            x = torch.randn(size)
            torch.testing.assert_close(torch.fft.rfft(x.to("tpu")).cpu(), torch.fft.rfft(x))
    assert deferfuse.stats().compiles <= 24


_UNALIKE = (
    *(torch.sin, torch.cos, torch.frac, torch.tanh, torch.exp, torch.sigmoid, torch.erf, torch.abs),
    *(torch.floor, torch.ceil, torch.atan, torch.sinh, torch.cosh, torch.relu, torch.sign),
    *(torch.expm1, torch.trunc, torch.asinh, torch.round, torch.erfc),
)


def read_many_metrics(size):
    """As a trainer's logging does: each read ends a small region of ops that no other has."""
    x = torch.rand(size)
    for op in _UNALIKE:
        torch.testing.assert_close(op(op(x.to("tpu"))).cpu(), op(op(x)))


def test_many_small_regions_share_one_advance():
    for size in range(1201, 1221):
        read_many_metrics(size)
    assert deferfuse.stats().compiles == ADVANCE_OF_ALL
    assert "one of many small regions" in str(deferfuse.explain())


def test_a_small_region_that_becomes_the_main_work_is_compiled_unless_that_is_forbidden():
    read_many_metrics(1231)
    x = torch.rand(1232)
    deferfuse.reset_stats()
    with deferfuse.no_recompile():
        for _ in range(20):
            torch.testing.assert_close(x.to("tpu").log1p().sqrt().cpu(), x.log1p().sqrt())
    for _ in range(3):
        torch.testing.assert_close(x.to("tpu").log1p().sqrt().cpu(), x.log1p().sqrt())
    assert deferfuse.stats().compiles == 1


def test_one_preparation_of_an_op_serves_other_sizes_and_offsets():
    def program(device):
        base = torch.arange(120.0).reshape(10, 12).to(device)
        for at in range(2, 9):
            base[at:, 1 : at + 2].mul_(0.5).add_(base[0, at])
        return base, torch.cat([base[:at].sum(0) for at in range(2, 9)])

    with interpreting() as refusals:
        assert_matches_cpu(program)
    assert deferfuse.stats().compiles == 0 and not refusals
