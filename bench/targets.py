"""The speed and memory targets. Each is a ratio of two figures from one run."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from bench.measure import Result
from bench.programs import PROGRAMS, WITHOUT_BFLOAT16
from bench.workloads import MICROBENCHMARKS, WORKLOADS

Results = dict[str, dict[str, Result]]


@dataclass(frozen=True)
class Verdict:
    title: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))


def speed(results: Results, names: Iterable[str], contender: str, baseline: str) -> list[float]:
    """For each of these workloads that both ran."""
    both = (
        results[name] for name in names if {contender, baseline} <= results.get(name, {}).keys()
    )
    return [each[baseline].median / each[contender].median for each in both]


def _ratio(
    results: Results,
    text: str,
    workload: str,
    above: str,
    below: str,
    figure: str = "median",
    **bound: float,
) -> Iterator[Verdict]:
    found = results.get(workload, {})
    if above in found and below in found:
        value = getattr(found[above], figure) / getattr(found[below], figure)
        yield Verdict(f"{WORKLOADS[workload].title}: {text}", value, **bound)


def _summary(text: str, speeds: list[float], mean: float, least: float) -> Iterator[Verdict]:
    if len(speeds) > 1:
        yield Verdict(f"{text}: geometric mean", statistics.geometric_mean(speeds), at_least=mean)
    if speeds:
        yield Verdict(f"{text}: the slowest", min(speeds), at_least=least)


def _of_programs(results: Results) -> Iterator[Verdict]:
    ratio, speeds = partial(_ratio, results), partial(speed, results, PROGRAMS, "fused")
    others = speed(results, WITHOUT_BFLOAT16, "fused", "native")
    yield from _summary("Whole programs but bfloat16, against native eager", others, 1.4, 0.9)
    yield from _summary("Whole programs against Strict", speeds("strict"), 1.5, 1)
    yield from ratio("speed against native eager", "deep", "native", "fused", at_least=1.7)
    yield from ratio("compiled, against native eager", "deep", "native", "backend", at_least=3)
    yield from ratio("compiled, against Inductor", "deep", "compile", "backend", at_least=1)


def _of_microbenchmarks(results: Results, on_cpu: bool) -> Iterator[Verdict]:
    ratio = partial(_ratio, results)
    against_strict = speed(results, MICROBENCHMARKS, "fused", "strict")
    yield from _summary("Microbenchmarks against Strict", against_strict, 3, 1)
    for name, least in {"tiny": 3, "chain": 3, "gpt": 1.5}.items():
        yield from ratio("speed against Strict", name, "strict", "fused", at_least=least)
    yield from ratio("Strict's time against bare launches", "tiny", "strict", "bare", at_most=2.5)
    floors = {"tiny": (1, 2), "chain": (5, 8), "gpt": (1.2, 2), "gpt2": (1.3, 1.3)}
    for name, (on_host, on_gpu) in floors.items():
        least = on_host if on_cpu else on_gpu
        yield from ratio("speed against native eager", name, "native", "fused", at_least=least)
    if on_cpu:
        text = "a block's speed against native eager"
        yield from ratio(text, "chain", "native", "block", at_least=8)
        for name in ("mlp", "gpt", "bert"):
            text = "a block's time against the device's"
            yield from ratio(text, name, "block", "fused", at_most=1.3)
    else:
        yield from ratio("speed against torch.compile", "gpt", "compile", "fused", at_least=1)


def judge_accelerator(seconds: dict[str, dict[str, float]]) -> list[Verdict]:
    """`seconds` has each program's step, by contender."""

    def speeds(contender: str, baseline: str) -> list[float]:
        both = (each for each in seconds.values() if {contender, baseline} <= each.keys())
        return [each[baseline] / each[contender] for each in both]

    return [
        *_summary("Unchanged programs against eager", speeds("fused", "native"), 2, 1),
        *_summary("Compiled, against reduce-overhead", speeds("backend", "graphs"), 1, 1),
    ]


def judge(results: Results, platform: str) -> list[Verdict]:
    """The targets whose contenders both ran."""
    ratio = partial(_ratio, results)
    verdicts = [*_of_programs(results), *_of_microbenchmarks(results, platform == "cpu")]
    for name in results:
        verdicts += ratio("speed against PyTorch/XLA", name, "xla", "fused", at_least=3)
    if costs := speed(results, results, "excess", "fused"):
        text = "Time against excess precision: geometric mean"
        verdicts.append(Verdict(text, statistics.geometric_mean(costs), at_most=1.05))
    starts = [
        verdict.ratio
        for name in results
        for verdict in ratio("", name, "fused", "compile", "cold_start")
    ]
    if starts:
        verdicts.append(
            Verdict("First step against torch.compile: the worst", max(starts), None, 1)
        )
    for name in (each for each in results if each == "chain" or WORKLOADS[each].trains):
        most = 0.5 if name == "chain" else 1
        verdicts += ratio(
            "peak memory against Strict", name, "fused", "strict", "peak_bytes", at_most=most
        )
    return verdicts
