"""A plan that is derived from its family is the one that planning from scratch would make."""

import contextlib
import itertools
import random
import warnings
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from deferfuse.compat.torch_internals import unobserved
from deferfuse.frontends.device import transfers
from deferfuse.graph.arrays import dense_strides
from deferfuse.graph.region import pack
from deferfuse.graph.traces import Trace, gcd
from deferfuse.record.planning.families import Families
from deferfuse.record.planning.planner import make_plan
from deferfuse.record.planning.stand_ins import StandIn
from deferfuse.record.recorder import Recorder
from deferfuse.shapes.forms import Form
from deferfuse.shapes.observations import Observer
from tests.support import significant_strides


def essentials(made):
    """All but the strides of axes of size 1, which a large call does not get from the CPU."""
    plan = made.plan
    fresh = [
        (dtype, shape, [step for size, step in zip(shape, strides, strict=True) if size > 1], size)
        for (_, dtype), shape, strides, size in made.fresh
    ]
    wiring = plan.reads, plan.results, plan.flows, plan.replaces, plan.word_count, plan.weight
    binding = made.offsets, made.written, made.slots, made.returns, made.repeatable
    return plan.template, plan.name, wiring, binding, fresh, [each.size for each in plan.storages]


class Checker:
    """Plans each derived call from scratch too. It notes differences, which callers might catch."""

    def __init__(self):
        self.derived, self.differences = Counter(), []
        self._observer = Observer()

    def compare(self, call, derived):
        self.derived[call.operator.functional_name] += 1
        try:
            with unobserved():
                scratch = make_plan(StandIn(call))
            assert essentials(derived) == essentials(scratch)
            if derived.fresh == scratch.fresh:
                assert derived.plan.id == scratch.plan.id
                assert derived.plan.describe() == scratch.plan.describe()
                assert derived.plan.result_types == scratch.plan.result_types
                assert derived.plan.offset_views == scratch.plan.offset_views
            offsets = [call.tensors()[at].storage_offset() for at in derived.offsets]
            outline = Form.of(derived.plan, offsets).outline
            traced = self._observer._outline(derived.plan, offsets)
            assert traced == (outline.structure, pack(outline.numbers.tolist()))
        except Exception as error:
            layouts = [(tuple(each.shape), each.stride()) for each in call.tensors()]
            self.differences.append(f"{call.operator.op} {layouts}: {error!r:.600}")


@pytest.fixture
def checker(monkeypatch, fused):
    checker, derive = Checker(), Families.derive

    def checked(self, call, signature):
        if (derived := derive(self, call, signature)) is not None:
            checker.compare(call, derived)
        return derived

    monkeypatch.setattr(Families, "derive", checked)
    Recorder.forget_signatures()
    yield checker
    assert not checker.differences


def outcome(function, device, sizes):
    """The layout of the results, or the error. They die before anything is compiled."""

    def make(*shape, dtype=torch.float32):
        if device == "cpu":
            return torch.zeros(shape, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    try:
        with torch.device(device):
            results = function(make, *sizes)
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error)
    results = results if isinstance(results, tuple) else (results,)
    return [
        (each.dtype, each.shape, each.numel() and significant_strides(each)) for each in results
    ]


def attention(make, heads, length):
    query, key = make(1, length, heads, 8).transpose(1, 2), make(1, 4, length, 8)
    return functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)


def channels_last(tensor):
    return tensor.permute(0, 3, 1, 2)


def convolution_backward(make, batch, length):
    tensors = make(batch + 1, 25, length + 1), make(batch + 1, 24, length + 3), make(25, 24, 3)
    settings = [25], [1], [0], [1], False, [0], 1, [True] * 3
    return torch.ops.aten.convolution_backward(*tensors, *settings)


CALLS = {
    "convolution": lambda make, n, m: functional.conv2d(
        make(2, 5 * n, n + m, m), make(15, m, 5, 3), make(15), (4, 1), (0, 1), groups=5
    ),
    "convolution_backward": convolution_backward,
    "max_pool2d_with_indices": lambda make, n, m: functional.max_pool2d(
        make(2, n, m), 3, 2, dilation=2, return_indices=True
    ),
    "avg_pool2d": lambda make, n, m: functional.avg_pool2d(channels_last(make(2, n, m, 5)), 4, 3),
    "avg_pool2d_backward": lambda make, n, m: torch.ops.aten.avg_pool2d_backward(
        make(2, m + 20, 15), make(2, 2 * n + 40, 30), [2, 2], [], [0, 0], False, True, None
    ),
    "reflection_pad1d": lambda make, n, m: functional.pad(make(n + 1, m), (6, 2), "reflect"),
    "reflection_pad2d": lambda make, n, m: functional.pad(make(2, n, m), (1, 0, 0, 6), "reflect"),
    "replication_pad2d": lambda make, n, m: functional.pad(
        make(2, n, m), (9, 0, 1, 2), "replicate"
    ),
    "_fft_c2c": lambda make, n, m: torch.fft.fft(make(n + 1, m, dtype=torch.cfloat), dim=0),
    "_fft_r2c": lambda make, n, m: torch.fft.rfft(make(2, m + 1, n).transpose(1, 2), dim=1),
    "_fft_c2r": lambda make, n, m: torch.fft.irfft(make(n + 1, m, dtype=torch.cfloat), 12),
    "unfold_backward": lambda make, n, m: torch.ops.aten.unfold_backward(
        make(n + 1, m + 1, 6), [n + 1, 2 * m + 6], 1, 6, 2
    ),
    "native_batch_norm": lambda make, n, m: functional.batch_norm(
        make(2, n, 5, m + 6), make(m), make(m)
    ),
    "add": lambda make, n, m: make(n, 6) + make(m, 1).expand(m, 6),
    "mul": lambda make, n, m: make(n, m).t() * make(m, 9)[:, :n],
    "copy": lambda make, n, m: make(n, 1).copy_(make(m, 1)),
    "neg": lambda make, n, m: make(1, n, m)[:, -1:].neg(),
    "sub": lambda make, n, m: make(40).as_strided((n, 2), (m, 1)).sub_(1),
    "mm": lambda make, n, m: make(6, n) @ make(m, 7),
    "sum": lambda make, n, m: make(n, m, 2).permute(2, 0, 1).sum(1),
    "cat": lambda make, n, m: torch.cat([make(n, 7), make(1, m)]),
    "stack": lambda make, n, m: torch.stack([make(n), make(m)] * 2, -1),
    "repeat": lambda make, n, m: make(n).repeat(2, m),
    "constant_pad_nd": lambda make, n, m: functional.pad(make(2, n), (1, m - 4)),
    "arange": lambda make, n, m: torch.arange(0, n * m - 5, 3),
    "full": lambda make, n, m: torch.full((n, m - 1), 2.5),
    "topk": lambda make, n, m: tuple(make(2, n).topk(m)),
    "gather": lambda make, n, m: make(n, 6).gather(1, make(m, 2, dtype=torch.int64)),
    "embedding": lambda make, n, m: functional.embedding(
        make(m, dtype=torch.int64), make(n + 1, 2)
    ),
    "relu": lambda make, n, m: channels_last(make(2, n, 1, m)).relu(),
    "_scaled_dot_product_flash_attention_for_cpu": lambda make, n, m: attention(make, n + 4, m + 1),
}
# Ordinary sizes come first, so that the odd ones meet a family.
SIZES = [(8, 8), (9, 9), (12, 12), (8, 7), (12, 7), (9, 7), (8, 10), (4, 11), (8, 13), (9, 14)]
SIZES += itertools.product((0, 1, 4, 6, 7), (0, 1, 2, 6, 7))


@pytest.mark.parametrize("name", CALLS)
def test_derived_plans_have_the_results_and_errors_of_the_cpu(checker, name):
    for sizes in SIZES:
        expected = outcome(CALLS[name], "cpu", sizes)
        assert outcome(CALLS[name], "tpu", sizes) == expected, sizes
    assert checker.derived[name]


def test_sizes_that_fit_by_chance_make_no_family(checker):
    def normalize(make, channels, batch):
        weight = make(2, 2)
        return functional.batch_norm(make(batch, channels), None, None, weight, training=True)

    for sizes in [(4, 9), (4, 10), (4, 11), (4, 12), (5, 13)]:
        assert outcome(normalize, "tpu", sizes) == outcome(normalize, "cpu", sizes)
    assert outcome(normalize, "tpu", (5, 13)) is RuntimeError


def test_a_trace_answers_as_its_code_does_or_not_at_all():
    def compute(first, second, third):
        larger = max(first, second)
        return [larger * 2 - third, (gcd(first, second), first // 3)] if first % 3 else [third]

    trace = Trace((10, 4, 7))
    repeat = trace.repeater(compute(trace.input(0, 2), trace.input(1, 2), 7))
    for first, second, third in itertools.product(range(12), range(12), (7, 8)):
        same_branches = third == 7 and first >= second >= 2 and first % 3
        expected = compute(first, second, third) if same_branches else None
        assert repeat((first, second, third)) == expected
    for unseen_use in (int, hash, range):
        with pytest.raises(TypeError):
            unseen_use(trace.input(0, 2))


def _resized(sample, change, chooser, layout):
    """The sample on the device with no data, and with `change` applied to its sizes."""
    made = {}

    def convert(leaf):
        if type(leaf) is int and 3 < leaf < 100:
            return change(leaf)
        if not torch.is_tensor(leaf):
            return leaf
        if id(leaf) not in made:
            shape = [change(size) for size in leaf.shape]
            order = list(range(leaf.ndim))
            if layout == "permuted":
                chooser.shuffle(order)
            whole = [size + (layout == "sliced") for size in shape]
            strides = dense_strides(whole, order)
            tensor = torch.empty_strided(whole, strides, dtype=leaf.dtype, device="tpu")
            tensor = tensor[
                tuple(slice(big - size, big) for big, size in zip(whole, shape, strict=True))
            ]
            made[id(leaf)] = tensor.requires_grad_(leaf.requires_grad)
        return made[id(leaf)]

    moved = sample._map(convert)
    if "device" in sample.keywords or (sample.entry.is_factory_function and not made):
        moved = replace(moved, keywords=moved.keywords | {"device": "tpu"})
    return moved


_SHIFTS = 4, 5, 9
# Their kernels trust their sizes, and crash on the CPU if one is wrong.
_UNCHECKED = {
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "lu_unpack",
}


def _size_changes(seed):
    """First those that keep a call right, then those that put one size out of line."""
    chooser = random.Random(seed)
    for shift in _SHIFTS:
        yield lambda size, shift=shift: size + shift * (size > 1)
    for shift in range(10, 15):
        counter, odd = itertools.count(), chooser.randrange(6)
        wrong = chooser.choice([0, 1, 2, 4, shift + 3, shift + 4, shift + 5, shift + 6, 30])
        yield (
            lambda size, shift=shift, counter=counter, odd=odd, wrong=wrong: (
                wrong if next(counter) == odd else size + shift * (size > 1)
            )
        )


@pytest.mark.long
@pytest.mark.parametrize("part", range(8))
def test_derived_plans_of_scaled_opinfo_samples(checker, monkeypatch, part):
    from tests.opinfo import samples

    def refuse(*arguments):
        raise RuntimeError("nothing is computed")

    monkeypatch.setattr(transfers, "fetch", refuse)
    for entry in list(samples.entries().values())[part::8]:
        if entry.name in _UNCHECKED or torch.float32 not in entry.supported_dtypes("cpu"):
            continue
        found = samples.samples_of(entry, torch.float32, 0, entry.supports_autograd)
        small = [each for each in found if all(0 < t.numel() < 500 for t in each.tensors())]
        chosen = samples.choose([each for each in small if _has_sizes(each)], 3, 0)
        for sample, layout in zip(chosen, ("dense", "permuted", "sliced"), strict=False):
            before = checker.derived.total()
            for turn, change in enumerate(_size_changes(f"{entry.full_name} {layout}")):
                # A wrong size tests only a family, and may crash a kernel that has none.
                if turn == len(_SHIFTS) and checker.derived.total() == before:
                    break
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    _run_both_passes(_resized(sample, change, random.Random(0), layout))
                with contextlib.suppress(IndexError, RuntimeError):  # a wrong size's run-time check
                    torch.tpu.synchronize()
    assert len(checker.derived) >= 20


def _has_sizes(sample):
    ranks = [each.ndim for each in sample.tensors()]
    return not ranks or 0 < max(ranks) <= 4


def _run_both_passes(sample):
    result = sample.entry(*sample.arguments, **sample.keywords)
    first = result if torch.is_tensor(result) else result[0]
    first.backward(torch.empty_like(first))
