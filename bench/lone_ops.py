"""Single ops of a size that matters, against native eager: `python -m bench.lone_ops`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench import machine, report
from bench.targets import Verdict

Case = tuple[Callable[..., Any], list[torch.Tensor]]


def _cases(size: int) -> dict[str, Case]:
    floats, integers = torch.randn(size), torch.randint(2**40, (size,))
    rows, bins = floats.view(-1, 1024), torch.randint(1024, (size,))
    return {
        "sort, float32": (lambda x: x.sort()[0], [floats]),
        "sort, int64": (lambda x: x.sort()[0], [integers]),
        "sort of rows, descending": (lambda x: x.sort(descending=True)[0], [rows]),
        "topk, float32": (lambda x: x.topk(50)[0], [floats]),
        "topk, int64": (lambda x: x.topk(50)[0], [integers]),
        "topk of rows": (lambda x: x.topk(8)[0], [rows]),
        "scatter": (lambda x, at: x.scatter(0, at, x), [floats, torch.randperm(size)]),
        "scatter_add": (lambda x, at: x.scatter_add(0, at, x), [floats, integers % size]),
        "scatter_add along rows": (
            lambda x, at: x.scatter_add(1, at, x),
            [rows, bins.view_as(rows)],
        ),
        "index_add of rows": (
            lambda x, at: x.index_add(0, at, x),
            [floats.view(-1, 64), integers[::64] % (size // 64)],
        ),
        "cumsum, float32": (lambda x: x.cumsum(0), [floats.abs()]),
        "cumsum, int64": (lambda x: x.cumsum(0), [bins]),
        "cumsum of rows": (lambda x: x.cumsum(1), [rows.abs()]),
        "bincount": (torch.bincount, [bins]),
    }


def _seconds(function: Callable[..., Any], operands: list[torch.Tensor], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = function(*operands)
        if not result.is_cpu:
            torch.tpu.synchronize()
    return time.perf_counter() - start


def compare(cases: dict[str, Case], rounds: int, **tolerances: float) -> Iterator[Verdict]:
    busy = []
    for name, (function, on_host) in cases.items():
        on_device = [each.to("tpu") for each in on_host]
        torch.testing.assert_close(function(*on_device).cpu(), function(*on_host), **tolerances)
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            for taken, operands in zip(times, (on_host, on_device), strict=True):
                busy.append(machine.cores_in_use())
                _seconds(function, operands, 1)
                taken.append(_seconds(function, operands, 3))
        native, ours = map(statistics.median, times)
        yield Verdict(
            f"{name}: time against native's {native / 3e-3:.2f} ms", ours / native, None, 2
        )
    machine.warn_if_busy(busy, "a lone op")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.lone_ops", description=__doc__)
    parser.add_argument("--rows", type=int, default=1024, help="of 1,024 elements")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    print(report.verdict_table(list(compare(_cases(options.rows * 1024), options.rounds))))


if __name__ == "__main__":
    main()
