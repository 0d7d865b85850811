"""Runs one entry's samples of one dtype on both devices."""

import contextlib
import warnings
from dataclasses import dataclass, field, replace

import torch

import deferfuse
from deferfuse.errors import FallbackWarning
from deferfuse.record import fallbacks
from deferfuse.runtime.journal import journal
from deferfuse.shapes.policy import UNEXPLAINED
from tests.opinfo import comparison, definedness, products, samples
from tests.opinfo.comparison import Mismatch
from tests.opinfo.samples import leaves, map_tensors, tensors
from tests.support import declare, forget_history

CHECKS = ("values", "gradients", "inplace", "out", "noncontiguous", "errors")
# Run only when asked for.
OTHER_CHECKS = ("transposed",)
_LEAVE_THE_DEVICE = {"cpu", "to"}
# The CPU's own kernels write out of bounds.
_CRASH_ON_STRIDED_OUT = {"lu_unpack", "linalg.lu", "triu", "tril"}


@dataclass(frozen=True)
class Settings:
    checks: tuple = CHECKS
    samples: int | None = None
    seed: int = 0
    # Only plan the calls, and compare sizes, dtypes, strides and errors.
    plan_only: bool = False
    # Treat every call as a large one, whose results are inferred without running it at full size.
    large: bool = False
    # Declare that one of each sample's sizes varies, so that it runs padded if it can.
    padded: bool = False
    # Run on CPU tensors in a `defer_and_fuse` block, with inputs that are still pending.
    block: bool = False
    # Run the op under autocast to bfloat16.
    autocast: bool = False
    # Take the samples from products.py.
    products: bool = False
    # Run "all" steps with ATen, as the floor does, or the "forward" or "backward" ones.
    interpreted: str | None = None


@dataclass
class Result:
    entry: str
    dtype: str
    ran: dict = field(default_factory=dict)  # samples, by check
    failures: dict = field(default_factory=dict)  # messages, by check
    refused: dict = field(default_factory=dict)  # by check: why the CPU ran no sample
    fallbacks: dict = field(default_factory=dict)  # by check: the reason for each op
    notes: list = field(default_factory=list)  # how values were compared, if not one for one
    seconds: float = 0.0
    padded: int = 0  # samples that ran with a bound


# Each program takes a sample on some device. It returns the op's results, and other tensors
# whose values must match too.


def _values(sample):
    results = sample.entry(*sample.arguments, **sample.keywords)
    return results, [] if sample.entry.name.startswith("resize") else sample.tensors()


def _transposed(sample):
    """The op's own result is not kept, so the compiler may fold the transposition into the op."""
    results = tensors(sample.entry(*sample.arguments, **sample.keywords))
    return [each.transpose(0, -1).contiguous() for each in results], []


def _inplace(sample):
    result = sample.entry.inplace_variant(*sample.arguments, **sample.keywords)
    return sample.arguments[0], [result is sample.arguments[0]]


def _gradients(sample):
    results = sample.differentiable_part(sample.entry(*sample.arguments, **sample.keywords))
    outputs = [each for each in tensors(results) if each.requires_grad]
    generator = torch.Generator().manual_seed(0)

    def weights(output):
        # Values that every dtype holds exactly, so that a float64 run has the same ones.
        parts = torch.randint(-16, 17, (2, *output.shape), generator=generator) / 16
        values = torch.complex(*parts) if output.is_complex() else parts[0]
        return values.to(output.dtype).to(output.device)

    inputs = [each for each in sample.tensors() if each.requires_grad]
    return [], torch.autograd.grad(outputs, inputs, list(map(weights, outputs)), allow_unused=True)


def _with_out(sample):
    """The sample with `out=` tensors: by turns of the right size, transposed, and empty."""
    on_cpu = sample.to("cpu")
    results = sample.entry(*on_cpu.arguments, **on_cpu.keywords)

    def out_for(result):
        if sample.number % 3 == 2:
            return result.new_empty(0)
        if sample.number % 3 == 1 and sample.entry.name not in _CRASH_ON_STRIDED_OUT:
            return result.new_zeros(result.shape[::-1]).permute(list(range(result.dim()))[::-1])
        return result.new_zeros(result.shape)

    out = out_for(results) if torch.is_tensor(results) else tuple(map(out_for, results))
    return replace(sample, keywords={**sample.keywords, "out": out})


def _out(sample):
    sample.entry(*sample.arguments, **sample.keywords)
    return sample.keywords["out"], []


_PROGRAMS = {"gradients": _gradients, "inplace": _inplace, "out": _out, "transposed": _transposed}
_VARIATIONS = {"out": _with_out, "noncontiguous": samples.Sample.noncontiguous}


def _download(values):
    return map_tensors(lambda tensor: tensor.detach().cpu(), values)


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _Trial:
    """One sample under one check. Making it runs the CPU, and raises if the CPU refuses."""

    def __init__(self, check, sample, settings):
        self.check, self.block, self.autocast = check, settings.block, settings.autocast
        self.sample = _VARIATIONS[check](sample) if check in _VARIATIONS else sample
        self.fallbacks = {}
        self.actual = self.error = None
        state = torch.get_rng_state()
        self.expected = self._run(self.sample, "cpu")
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def _run(self, sample, device):
        in_block = self.block and device == "tpu"
        moved = sample.to("cpu").pending() if in_block else sample.to(device)
        autocast = torch.autocast("cpu" if in_block else device, torch.bfloat16)
        with autocast if self.autocast else contextlib.nullcontext():
            versions = [each._version for each in moved.tensors()]
            results, others = map(leaves, _PROGRAMS.get(self.check, _values)(moved))
        # Autograd asks only whether a version has changed.
        pairs = zip(moved.tensors(), versions, strict=True)
        return [results, [*others, *(each._version != old for each, old in pairs)]]

    def record(self):
        fallbacks.forget_warnings()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            try:
                self.actual, self.error = self._run(self.sample, "tpu"), None
            except Exception as error:
                self.actual, self.error = None, error
        for text in (str(each.message) for each in caught if each.category is FallbackWarning):
            self.fallbacks[text.split()[0]] = text.partition("tensors: ")[2][:200]

    def _comparable(self, parts):
        results, others = _download(parts)
        return [*definedness.defined_part(results, self.sample), *others]

    def _exact(self):
        try:
            return self._comparable(self._run(self.sample.in_double_precision(), "cpu"))
        except Exception:
            return None

    def judge(self, plan_only):
        """Raise if the device was wrong. Otherwise return a note on the comparison, if any."""
        if self.error is not None:
            raise self.error
        actual, expected = leaves(self.actual), leaves(self.expected)
        if len(actual) != len(expected):
            raise Mismatch(f"{len(actual)} results for {len(expected)}")
        for got, wanted in zip(actual, expected, strict=True):
            comparison.compare_metadata(got, wanted)
        on_host = any(each.is_cpu for each in tensors(self.actual[0]))
        if on_host and not self.block and self.sample.entry.name not in _LEAVE_THE_DEVICE:
            raise Mismatch("a result is on the CPU")
        if plan_only:
            return None
        actual, expected = self._comparable(self.actual), self._comparable(self.expected)
        if self.is_random:
            return definedness.RANDOM
        entry = self.sample.entry
        note = definedness.DEFINED_PARTS.get(entry.full_name, [None])[0]
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            try:
                comparison.compare_values(entry, got, wanted)
            except Mismatch as mismatch:
                exact = self._exact()
                if not exact or not comparison.differs_by_rounding(
                    entry, got, wanted, exact[index]
                ):
                    raise Mismatch(f"result {index}: {mismatch}") from None
                note = definedness.ROUNDING
        return note


class _ErrorTrial(_Trial):
    def __init__(self, check, sample, settings):
        self.check, self.sample, self.fallbacks = check, sample, {}
        self.block, self.autocast = settings.block, settings.autocast
        try:
            self._run(sample, "cpu")
        except Exception as error:
            self.expected = error
        else:
            raise ValueError("the CPU accepts this sample")

    def judge(self, plan_only):
        error = self.error
        if error is None:
            try:
                _download(self.actual)
            except Exception as deferred:
                error = deferred
        if type(error) is not type(self.expected):
            got = "no error" if error is None else _describe(error)
            raise Mismatch(f"{got}, for {_describe(self.expected)}")


def _samples_of(entry, dtype, settings, requires_grad=False):
    source = products if settings.products else samples
    return source.samples_of(entry, dtype, settings.seed, requires_grad)


def _candidates(check, entry, dtype, settings, plain):
    if check == "errors":
        # Error inputs bring their own dtypes, so one dtype's run covers them.
        dtypes = entry.supported_dtypes("cpu")
        is_first = dtype == (torch.float32 if torch.float32 in dtypes else min(dtypes, key=str))
        return samples.error_samples_of(entry, settings.seed) if is_first else []
    if check == "gradients":
        if not entry.supports_autograd or dtype not in entry.supported_backward_dtypes("cpu"):
            return []
        return _samples_of(entry, dtype, settings, requires_grad=True)
    if check == "inplace":
        return [each for each in plain if entry.inplace_variant and not each.broadcasts_input]
    if check == "noncontiguous":
        return [each for each in plain if any(tensor.numel() > 1 for tensor in each.tensors())]
    return plain if check in ("values", "transposed") or entry.supports_out else []


def _trials(entry, dtype, settings, refused):
    plain = _samples_of(entry, dtype, settings)
    for check in settings.checks:
        candidates = _candidates(check, entry, dtype, settings, plain)
        count = settings.samples
        if count is not None and check in ("inplace", "out", "noncontiguous"):
            count = (count + 2) // 3  # these share their lowerings with "values"
        for sample in samples.choose(candidates, count, f"{settings.seed} {check} {dtype}"):
            try:
                yield (_ErrorTrial if check == "errors" else _Trial)(check, sample, settings)
            except Exception as error:  # the CPU does not take this form of the sample
                refused.setdefault(check, []).append(_describe(error))


def _record(batch, settings):
    try:
        with deferfuse.defer_and_fuse() if settings.block else contextlib.nullcontext():
            for trial in batch:
                if settings.padded:
                    _declare_a_size(trial.sample)
                trial.record()
    except Exception as error:  # a block raises its deferred errors as it ends
        for trial in batch:
            trial.error = trial.error or error


def _judge(trial, result, settings, alone):
    try:
        note = trial.judge(settings.plan_only)
    except Mismatch as mismatch:
        message = str(mismatch)
    except Exception as error:
        if not alone and trial.error is None:  # another sample may have spoilt the region
            _record([trial], settings)
            return _judge(trial, result, settings, alone=True)
        message = _describe(error)
    else:
        message = None
        if note is not None and note not in result.notes:
            result.notes.append(note)
    result.ran[trial.check] = result.ran.get(trial.check, 0) + 1
    if message is not None:
        result.failures.setdefault(trial.check, []).append(f"{trial.sample}: {message}")
    if trial.fallbacks:
        result.fallbacks.setdefault(trial.check, {}).update(trial.fallbacks)
    trial.actual = trial.error = None


def _declare_a_size(sample):
    forget_history()
    journal.clear()
    sizes = [size for each in sample.tensors() for size in each.shape if size > 1]
    if sizes:
        size = sizes[sample.number % len(sizes)]
        declare(size, size + 3)


def _count_padded(result, check):
    programs = [each.program for each in journal.builds if each.outcome == "compiled"]
    result.padded += any(each.bounds for each in programs)
    # Either way the exact executable has run, and its right values hide the fault.
    for remark in (each.remark for each in programs):
        if remark.startswith(UNEXPLAINED) or "failed at launch" in remark:
            result.failures.setdefault(check, []).append(remark)


# Samples that share a region, and so one compile.
_BATCH = 24


def run_entry(name, dtype_name, settings):
    entry, result = samples.entries()[name], Result(name, dtype_name)
    with warnings.catch_warnings(action="ignore"):
        trials = list(_trials(entry, getattr(torch, dtype_name), settings, result.refused))
        ordinary = [each for each in trials if each.check != "errors"]
        # Results that die at once are not compiled, and a bound is declared for a whole region.
        size = 1 if settings.plan_only or settings.padded else _BATCH
        batches = [ordinary[start : start + size] for start in range(0, len(ordinary), size)]
        batches += [[each] for each in trials if each.check == "errors"]
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
            for batch in batches:
                forget_history()
                _record(batch, settings)
                for trial in batch:
                    _judge(trial, result, settings, alone=len(batch) == 1)
                if settings.padded:
                    _count_padded(result, batch[0].check)
        with contextlib.suppress(Exception):  # a deferred error was judged, and must not linger
            torch.tpu.synchronize()
    return result
