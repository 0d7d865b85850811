"""Programs that never repeat exactly stop compiling, and give the CPU's numbers."""

import itertools
import random
from functools import partial

import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.runtime.floor import chains
from deferfuse.runtime.floor.chains import Link
from deferfuse.runtime.floor.places import ADVANCE
from deferfuse.runtime.journal import journal
from deferfuse.runtime.launcher import Launcher
from tests.runtime import restless_loops
from tests.support import on_device

pytestmark = pytest.mark.filterwarnings("ignore::deferfuse.RecompileWarning")
long = partial(pytest.param, marks=pytest.mark.long)
_SIZES = itertools.count(131)
_OPS = [torch.sin, torch.cos, torch.tanh, torch.neg]


def last_third(loop, steps=60, **tolerances):
    """Compare a loop with the CPU, and return what its last third of steps counted."""
    torch.manual_seed(0)
    expected = list(itertools.islice(loop("cpu"), steps))
    torch.manual_seed(0)
    numbers = loop("tpu")
    actual = list(itertools.islice(numbers, steps * 2 // 3))
    assert not deferfuse.stats().fallbacks
    deferfuse.reset_stats()
    actual += itertools.islice(numbers, steps // 3)
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), **tolerances)
    return deferfuse.stats()


@pytest.mark.parametrize(
    "name",
    [
        *("grouped_product", "boolean_mask", "padded_batch", "moving_shift"),
        *map(long, ("random_crop_and_flip", "layer_drop", "autocast_on_varying_lengths")),
    ],
)
@pytest.mark.parametrize("mode_name", ["DEFER_AND_FUSE", long("DEFER_NEVER")])
def test_a_restless_loop_stops_compiling(name, mode_name):
    tolerances = {"rtol": 1.6e-2, "atol": 1e-5} if name.startswith("autocast") else {}
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode_name]):
        stats = last_third(getattr(restless_loops, name), **tolerances)
    assert stats.compiles <= 2 and not stats.fallbacks, deferfuse.explain()


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_layers_and_parameters_run_as_executables_of_their_own(fused, options):
    stats = last_third(partial(restless_loops.layer_drop, widths=range(3, 13), **options))
    assert stats.compiles <= 2
    assert "kept changing, so this one ran in pieces" in str(deferfuse.explain())
    assert stats.launches < stats.recorded_ops / 2


def test_a_model_keeps_its_executable_behind_an_op_that_cannot_be_bounded(fused):
    def loop(device):
        weight = torch.randn(2, 2).to(device)
        for length in itertools.count(9):
            state = torch.fft.irfft(torch.randn(length, dtype=torch.cfloat).to(device))[:2]
            for _ in range(9):
                state = (state @ weight).tanh()
            yield state.sum().item()

    stats = last_third(loop, steps=27)
    resizes = 0 if client.backend().is_host else 9  # an accelerator pads by a launch of its own
    assert stats.launches <= 3 * 9 + resizes and stats.compiles <= 9 + 1 + resizes
    assert {len(each.program.nodes) for each in journal.builds} == {1}


def repeated(x, count):
    for _ in range(count):
        x = (x * x).cos()
    return x


def test_a_loop_is_not_compiled_for_each_new_count(fused):
    x = on_device(next(_SIZES))
    for count in range(3, 20):
        torch.testing.assert_close(repeated(x, count).cpu(), repeated(x.cpu(), count))
    assert sum(len(each.program.nodes) > 2 for each in journal.builds) <= ADVANCE // 2


def test_loops_that_each_come_back_are_all_compiled_whole(fused):
    x = on_device(next(_SIZES))
    for count in range(3, 9):
        for _ in range(2):
            torch.testing.assert_close(repeated(x, count).cpu(), repeated(x.cpu(), count))
    assert deferfuse.stats().launches == 12 and deferfuse.stats().compiles == 6


def path(x, number):
    """Another sequence of ops for each number."""
    for digit in range(5):
        x = _OPS[number // 4**digit % 4](x)
    return x


def make_restless(then=lambda x: x):
    """Return a tensor of a size that no other test has compiled for."""
    x = on_device(next(_SIZES))
    for number in range(ADVANCE + 4):
        then(path(x, 228 + 97 * number)).cpu()
    assert "ran in pieces" in str(deferfuse.explain())
    deferfuse.reset_stats()
    return x


def test_a_program_that_settles_is_fused_whole_again(fused):
    x = make_restless()
    launches = []
    for _ in range(20):
        before = deferfuse.stats().launches
        torch.testing.assert_close(path(x, 27).cpu(), path(x.cpu(), 27))
        launches.append(deferfuse.stats().launches - before)
    assert launches[0] == 5 and launches[-3:] == [1, 1, 1]


def test_new_paths_compile_nothing_where_that_is_forbidden(fused):
    x = make_restless()
    with deferfuse.no_recompile():
        for number in range(40):
            torch.testing.assert_close(path(x, number * 4 + 1).cpu(), path(x.cpu(), number * 4 + 1))


def test_a_bad_index_in_a_piece_fails_only_what_depends_on_it(fused):
    good, bad = torch.tensor([1.0]).to("tpu"), torch.tensor([999.0]).to("tpu")
    x = make_restless(lambda x: x.index_select(0, good.long()))
    before = path(x, 11)
    after = before.index_select(0, bad.long()).sin()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert "ran in pieces" in str(deferfuse.explain())
    torch.testing.assert_close(before.cpu(), path(x.cpu(), 11))
    for failed in (after, after.cos()):
        with pytest.raises(IndexError, match=r"index_select at test_floor\.py"):
            failed.cpu()


def test_a_block_in_pieces_stops_at_the_op_at_fault():
    def block(total, number, index):
        with deferfuse.defer_and_fuse():
            total.add_(path(total, number))
            total.add_(total.gather(0, index.abs().long()))
            total.add_(1)

    total = torch.randn(3)
    for number in range(ADVANCE + 2):
        block(total, 228 + 97 * number, torch.tensor([1.0, 1, 1]))
    deferfuse.reset_stats()
    expected = total + path(total, 11)
    with pytest.raises((IndexError, RuntimeError), match="gather"):
        block(total, 11, torch.tensor([3.0, 1, 1]))
    assert "ran in pieces" in str(deferfuse.explain())
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("is_after", [False, True])
def test_ctrl_c_between_pieces_loses_nothing(fused, monkeypatch, is_after):
    x = make_restless()
    total = torch.zeros(x.shape).to("tpu")
    launch, calls = Launcher.start, itertools.count()

    def interrupted(*arguments):
        if next(calls) % 2:
            return launch(*arguments)
        if is_after:
            launch(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Launcher, "start", interrupted)
    total.add_(path(x, 19)).mul_(2)
    interruptions, result = 0, None
    while result is None:
        try:
            result = total.cpu()
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions >= 4
    torch.testing.assert_close(result, path(x.cpu(), 19) * 2)


def test_lists_that_change_are_updated_item_by_item():
    choice = random.Random(0)
    expected = list(torch.randn(12, 2, next(_SIZES)))
    # Some are views of one storage, and one comes twice.
    buffer = torch.stack(expected[:4]).to("tpu")
    actual = [*buffer, *(each.to("tpu") for each in expected[4:])]
    for step in range(36):
        if step == 26:
            deferfuse.reset_stats()
        chosen = [0, *choice.sample(range(12), choice.randrange(3, 9)), 3]
        numbers = [choice.random() for _ in chosen]
        for tensors in (expected, actual):
            torch._foreach_add_([tensors[at] for at in chosen], numbers)
        torch.testing.assert_close(actual, expected, check_device=False)
    assert deferfuse.stats().compiles == 0, deferfuse.explain()


def links(text):
    """A capital is an op at a size that never comes back."""
    return [Link(ord(each), ord(each) if each.islower() else random.random()) for each in text]


@pytest.mark.parametrize(
    ("regions", "new", "parts"),
    [
        (["abcxyz", "abcabcxyz", "xyz", "abcabcabcxyz"], "abcabcqxyz", "abc abc q xyz"),
        (["ABCfxyz", "ABCxyz", "ABCfxyz", "ABCxyz"], "ABCfxyz", "ABC f xyz"),
        (["ABC!DEF"] * 4, "ABC!DEF", "ABC ! DEF"),
        (["ABC" + "abcdefghijklmnop"] * 3, "ABCabcdefghijklmnop", "ABC abcdefghijklmnop"),
    ],
)
def test_chains(regions, new, parts):
    learned = chains.learn([*map(links, regions)], exact={ord("!")})
    found = chains.cover(links(new), learned)
    assert " ".join(new[part.start : part.stop] for part, _ in found) == parts
