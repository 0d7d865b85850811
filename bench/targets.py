"""The speed and memory targets. Each is a ratio of two figures from one run."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from bench.measure import Result
from bench.workloads import WORKLOADS

Results = dict[str, dict[str, Result]]

# The others spend their time on the host: in Python, or between reads.
_ON_THE_DEVICE = ("chain", "norm", "adamw", "gpt", "gpt2", "resnet", "bert", "stencil")


@dataclass(frozen=True)
class Verdict:
    title: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))


def judge(results: Results, platform: str) -> list[Verdict]:
    """The targets whose contenders both ran."""

    def ratio(
        text: str, workload: str, above: str, below: str, figure: str = "median", **bound: float
    ) -> Iterator[Verdict]:
        found = results.get(workload, {})
        if above in found and below in found:
            value = getattr(found[above], figure) / getattr(found[below], figure)
            yield Verdict(f"{WORKLOADS[workload].title}: {text}", value, **bound)

    on_cpu = platform == "cpu"
    floors = {"tiny": 3, "chain": 3, "gpt": 1.5}
    verdicts = [
        verdict
        for name in results
        for verdict in ratio(
            "speed against Strict", name, "strict", "fused", at_least=floors.get(name, 1)
        )
    ]
    if len(verdicts) > 1:
        mean = statistics.geometric_mean(each.ratio for each in verdicts)
        verdicts.append(Verdict("Geometric mean of the speeds against Strict", mean, at_least=3))
    verdicts += ratio("Strict's time against bare launches", "tiny", "strict", "bare", at_most=2.5)
    verdicts += ratio(
        "time against native eager", "tiny", "fused", "native", at_most=1 if on_cpu else 0.5
    )
    verdicts += ratio(
        "speed against native eager", "chain", "native", "fused", at_least=5 if on_cpu else 8
    )
    verdicts += ratio(
        "speed against native eager", "gpt", "native", "fused", at_least=1.2 if on_cpu else 2
    )
    verdicts += ratio("speed against native eager", "gpt2", "native", "fused", at_least=1.3)
    if on_cpu:
        verdicts += ratio(
            "defer_and_fuse()'s speed against native eager", "chain", "native", "block", at_least=8
        )
        for name in ("mlp", "gpt", "bert"):
            verdicts += ratio(
                "defer_and_fuse()'s time against the device's", name, "block", "fused", at_most=1.3
            )
    else:
        verdicts += ratio("speed against torch.compile", "gpt", "compile", "fused", at_least=1)
    for name in _ON_THE_DEVICE:
        verdicts += ratio("time against jax.jit by hand", name, "fused", "ceiling", at_most=1.15)
    compiled = 'torch.compile(backend="tpu")'
    verdicts += ratio(
        f"{compiled}'s time against jax.jit by hand", "gpt", "backend", "ceiling", at_most=1.15
    )
    for name in results:
        verdicts += ratio("speed against PyTorch/XLA", name, "xla", "fused", at_least=3)
    for name in results:
        verdicts += ratio(
            "cold start against torch.compile", name, "fused", "compile", "cold_start", at_most=1
        )
    for name in (each for each in results if each == "chain" or WORKLOADS[each].trains):
        most = 0.5 if name == "chain" else 1
        verdicts += ratio(
            "peak memory against Strict", name, "fused", "strict", "peak_bytes", at_most=most
        )
    return verdicts
