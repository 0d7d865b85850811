"""Counts, positions and list lengths that change give the CPU's results, and stop compiling."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import deferfuse
from deferfuse.shapes.families import Family
from deferfuse.shapes.policy import size_policy
from deferfuse.shapes.size_models import Padding
from tests.shapes.moving_programs import PROGRAMS, run
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.filterwarnings("ignore::deferfuse.RecompileWarning")

QUICK = {"nonzero"}


@pytest.fixture
def choices(monkeypatch):
    """Has an op padded from its third shape on, and lists what became of each."""
    made, choose = [], size_policy.padded

    def evidence(family, observation, *options):
        return [observation.numbers, *family.seen] * (len(family.seen) > 1)

    def padded(*arguments, **keywords):
        made.append(choose(*arguments, **keywords))
        return made[-1]

    monkeypatch.setattr(Family, "evidence", evidence)
    monkeypatch.setitem(vars(size_policy), "padded", padded)
    return made


def compiles_of(program, **tolerances):
    before = deferfuse.stats().compiles
    assert_matches_cpu(program, **tolerances)
    return deferfuse.stats().compiles - before


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[] if each in QUICK else pytest.mark.long) for each in PROGRAMS],
)
def test_lone_ops_are_padded(name, choices):
    # An offset that moves is an input of an exact executable too.
    counts, wanted = [], object if name == "slice_scatter" else Padding
    while (
        len(counts) < 5 or any(counts[-2:]) or not any(isinstance(each, wanted) for each in choices)
    ):
        assert len(counts) < 24, (counts, str(deferfuse.explain()))
        program = partial(run, PROGRAMS[name], len(counts))
        # Sums are taken in another order, and over hundreds of terms for a convolution's weight.
        counts.append(compiles_of(program, strides=False, rtol=1e-4, atol=1e-4))
    refusals = [
        each.model.refusal if isinstance(each, Padding) else each.remark for each in choices
    ]
    assert not [each for each in refusals if each and not each.startswith("too many")]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.bool, marks=pytest.mark.long)]
)
def test_a_new_shift_or_diagonal_compiles_nothing(fused, dtype):
    def program(number, device):
        grid = torch.randn(7, 9).relu().to(dtype).to(device)
        rolled = grid.roll(number), grid.roll((number, -number), (0, -1))
        return *rolled, grid.tril(number), grid.triu(number)

    # A float32 would round the last two.
    numbers = 5, 0, 1, -1, 7, -9, 300, 2**24 + 1, 3 - 2**31 + 1
    assert not any([compiles_of(partial(program, each)) for each in numbers][1:])
    compiles_of(partial(program, 2**40 + 1))


def test_a_bad_rank_fails_at_the_call_once_ranks_move(choices):
    values = torch.randn(20)
    for rank in range(1, 6):
        assert values.to("tpu").kthvalue(rank)[0].item() == values.kthvalue(rank)[0].item()
    assert isinstance(choices[-1], Padding)
    with pytest.raises(RuntimeError, match="out of range"):
        values.to("tpu").kthvalue(21)


@pytest.mark.long
def test_counts_of_0_and_1_among_padded_ones():
    def program(length, count, device):
        values = torch.randn(length, 2).to(device).requires_grad_()
        mask = (torch.randperm(length) < count).to(device)
        kept = values[mask]
        (gradient,) = torch.autograd.grad(kept.square().sum(), values)
        return kept, gradient, mask.nonzero(), (mask * 3).repeat_interleave(mask.long()).unique()

    warm_up = zip(range(17, 27), (9, 13, 7, 15, 11, 14, 8, 12, 10, 16), strict=True)
    for length, count in (*warm_up, (27, 0), (28, 1), (29, 2), (30, 30), (32, 32), (1, 1), (0, 0)):
        compiles_of(partial(program, length, count))
    assert "padded to serve" in str(deferfuse.explain())


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_a_padded_resize_reads_the_pixels_that_the_cpu_reads(fused, options):
    """Infinities show a tap that should not count. Sizes that stay or double are special."""

    def program(height, width, device):
        image = torch.randn(1, 2, height, width)
        image[0, 0, height // 2, width // 3] = math.inf
        return F.interpolate(image.to(device), (42, 41), **options).nan_to_num(9, 9, 9)

    sizes = itertools.product((33, 21, 63, 42, 14), (47, 37, 41, 59, 13, 3))
    counts = [compiles_of(partial(program, *each), rtol=1e-4, atol=1e-4) for each in sizes]
    assert sum(counts) < len(counts) // 2


@pytest.mark.long
def test_topk_takes_no_padding_among_nans_and_infinities(fused):
    def program(length, count, device):
        values = torch.tensor([math.nan, -math.inf, math.inf] * 11)[:length].to(device)
        tops = values.topk(count), values.topk(count, largest=False)
        return [(each.values, each.indices.max() < length) for each in tops]

    sizes = (17, 9), (29, 28), (23, 21), (31, 7), (19, 18), (27, 25), (22, 11), (25, 25)
    assert 0 in [compiles_of(partial(program, *each)) for each in sizes]


@pytest.mark.long
@pytest.mark.parametrize(
    "join",
    [
        lambda parts: torch.stack([each[0, 0] for each in parts]),
        lambda parts: torch.stack(parts, -1),
        lambda parts: torch.cat(parts, 1),
    ],
    ids=["losses", "stack", "cat"],
)
def test_a_growing_list_stops_compiling(join):
    parts = {"cpu": [torch.randn(2, 3) for _ in range(64)]}
    parts["tpu"] = [each.to("tpu") for each in parts["cpu"]]
    counts = [compiles_of(lambda device, n=n: join(parts[device][:n])) for n in range(1, 65)]
    assert sum(counts[40:]) <= 2, counts


@pytest.mark.long
def test_ragged_lists_stop_compiling_and_have_gradients():
    def program(lengths, device):
        parts = [torch.randn(length, 3).to(device).requires_grad_() for length in lengths]
        joined = torch.cat(parts)
        return joined, torch.autograd.grad(joined, parts, joined.detach())

    choice = random.Random(0)
    lists = ([choice.randrange(9) for _ in range(choice.randrange(20, 28))] for _ in range(50))
    counts = [compiles_of(partial(program, each)) for each in lists]
    assert sum(counts[-15:]) <= 2, counts


def test_lists_that_are_joined_in_groups_keep_their_errors_layouts_and_promotion(
    monkeypatch, fused
):
    monkeypatch.setattr("deferfuse.ops.indexing.joins._MOST_WHOLE", 0)

    def program(device):
        images = [torch.randn(2, 3, 2, 2).to(device) for _ in range(6)]
        last = [each.contiguous(memory_format=torch.channels_last) for each in images]
        mixed = [*images, images[0].double()]
        return [
            join(each, 1) for join in (torch.cat, torch.stack) for each in (images, last, mixed)
        ]

    assert_matches_cpu(program)
    rows = [torch.ones(2, 3, device="tpu")] * 5
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        torch.cat([*rows, rows[0].t()])
    with pytest.raises(IndexError, match="out of range"):
        torch.stack(rows, 3)


def masked_edges(step, device):
    edges = torch.randint(20, (2, 300 + step), generator=torch.Generator().manual_seed(step))
    edges = edges.to(device)
    return edges[:, edges[0] != edges[1]].sum()


def rolled_table(step, device):
    return torch.arange(400.0).reshape(100, 4).to(device).roll(step, 0)[:3].sum()


def resized_crop(step, device):
    choice = random.Random(step)
    top, left, height, width = (choice.randrange(*each) for each in [(16,)] * 2 + [(12, 32)] * 2)
    images = torch.rand(4, 3, 48, 48).to(device)[..., top : top + height, left : left + width]
    images = F.interpolate(images, (16, 16), mode="bilinear", antialias=True)
    return images.flip(-1) if choice.random() < 0.5 else images


@pytest.mark.long
@pytest.mark.parametrize("name", ["crop", "slice_scatter", "diag_embed", "roll", "history"])
def test_blocks_stop_compiling(name):
    def history(draw):
        return torch.stack([draw.floats(3) * 2 for _ in range(len(counts) + 1)]).detach()

    counts, program = [], PROGRAMS.get(name, history)
    for seed in range(32):
        deferfuse.reset_stats()
        with deferfuse.defer_and_fuse():
            results = run(program, seed, "cpu")
        torch.testing.assert_close(results, run(program, seed, "cpu"))
        assert deferfuse.stats().recorded_ops and not deferfuse.stats().fallbacks
        counts.append(deferfuse.stats().compiles)
    assert sum(counts[20:]) <= 2, counts


@pytest.mark.long
@pytest.mark.parametrize("loop", [masked_edges, rolled_table, resized_crop])
def test_loops_stop_compiling(mode, loop):
    counts = [compiles_of(partial(loop, step)) for step in range(60)]
    assert sum(counts[40:]) <= 2, counts
