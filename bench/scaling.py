"""How time and memory grow with the work, and what imports and run-time checks cost.

Each figure is a ratio of two measurements in one run: `python -m bench.scaling`.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch

from bench import models, programs, report
from bench.setting import Setting
from bench.targets import Verdict
from bench.worker import resident_bytes, trim
from bench.workloads import training


def _seconds(function: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        torch.tpu.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _start() -> int:
    """Return the memory of a process that has compiled something, and is idle."""
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    _seconds(_mlp_step(1))
    return trim()


def _mlp_step(layers: int) -> Callable[[], torch.Tensor]:
    batches = [(torch.randn(32, 128), torch.randint(10, (32,)))]
    return training(lambda: (models.mlp(128, layers), batches))(Setting("tpu"))


def layers(count: int) -> tuple[float, float, float]:
    """The first step's seconds, a later step's, and the memory."""
    idle, step = _start(), _mlp_step(count)
    first = _seconds(step)
    _seconds(step, 3)
    return first, _seconds(step, 50), trim() - idle


def steps(count: int) -> tuple[float, float]:
    """The seconds of a loop that never reads, and the whole process's peak memory."""
    _start()
    step = _mlp_step(3)
    _seconds(step, 3)
    trim()
    return _seconds(lambda: [step() is None for _ in range(count)]), resident_bytes("VmHWM")


def unrepeated(count: int) -> tuple[float, float]:
    """The seconds and the memory for ops with no repeat, compiles included."""
    idle, x = _start(), torch.rand(8).to("tpu")
    ops = random.Random(0).choices([torch.add, torch.sub, torch.mul], k=count)

    def run() -> None:
        y = x
        for op in ops:
            y = op(y, x)
        y.cpu()

    return _seconds(run), resident_bytes("VmHWM") - idle


def lookups(count: int, checked: bool) -> tuple[float]:
    """The seconds of a look-up of 4,096 rows, with the device's check of its indices or without."""
    from deferfuse.ops import tracing

    _start()
    if not checked:
        tracing.PlanRun.require = lambda *_: None
    table, ids = torch.randn(50257, 256).to("tpu"), torch.rand(8, 512).to("tpu")
    ids = (ids * 50256).long()  # the host cannot vouch for what is made from floats
    return (_seconds(lambda: torch.nn.functional.embedding(ids, table).sum().item(), count),)


def _knowledge_share(count: int) -> float:
    """The host's time for the deep Llama's step, against the same less its work on known values.

    Each batch is new, so that no verdict on its tokens is remembered.
    """
    from deferfuse.record import route
    from deferfuse.record.knowledge import facts, origins

    _start()
    spent = 0.0

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal spent
        start = time.perf_counter()
        result = function(*arguments)
        spent += time.perf_counter() - start
        return result

    parts = (route, "decide_checks"), (origins, "known_elements"), (facts.Facts, "of_upload")
    for owner, name in parts:
        setattr(owner, name, partial(timed, getattr(owner, name)))
    model, batches = programs.llama_task(12, 16, (2, 16))
    like, words = batches[0]["input_ids"], model.config.vocab_size
    tokens = [torch.randint_like(like, words) for _ in range(8 + count)]
    batches = [{"input_ids": each, "labels": each} for each in tokens]
    step, ratios = programs.training(lambda: (model, batches))(Setting("tpu")), []
    for _ in batches:
        spent, start = 0.0, time.thread_time()  # which leaves out its waits for the device
        step()
        whole = time.thread_time() - start
        ratios.append(whole / (whole - spent))
    return statistics.median(ratios[8:])


def _import_share() -> float:
    """The time of `import torch`, against that of the same import less deferfuse's part."""
    command = [sys.executable, "-X", "importtime", "-c", "import torch"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    taken = {line.split("|")[2].strip(): line.split("|")[1] for line in lines if "|" in line}
    return int(taken["torch"]) / (int(taken["torch"]) - int(taken["deferfuse"]))


def _ratios(function: Callable[[Any], tuple[float, ...]], less: Any, more: Any) -> list[float]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        below, above = processes.map(function, (less, more))
    return [large / small for small, large in zip(below, above, strict=True)]


def _verdicts(count: int) -> Iterator[Verdict]:
    depth = max(1, count // 250)
    text = f"{10 * depth} layers against {depth}"
    first, later, memory = _ratios(layers, depth, 10 * depth)
    yield Verdict(f"{text}: the first step", first, at_most=3)
    yield Verdict(f"{text}: a later step", later, at_most=10)
    yield Verdict(f"{text}: memory", memory, at_most=10)
    text = f"{10 * count:,} steps against {count:,}"
    seconds, memory = _ratios(steps, count, 10 * count)
    yield Verdict(f"{text}: time", seconds, at_most=10.5)
    yield Verdict(f"{text}: peak memory", memory, at_most=1.02)
    text = f"{100 * count:,} ops with no repeat against {10 * count:,}"
    seconds, memory = _ratios(unrepeated, 10 * count, 100 * count)
    yield Verdict(f"{text}: time", seconds, at_most=10.5)
    yield Verdict(f"{text}: peak memory", memory, at_most=10)
    (seconds,) = _ratios(partial(lookups, count), False, True)
    yield Verdict("An embedding with the device's check against without", seconds, at_most=1.1)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        share = process.submit(_knowledge_share, max(1, count // 5)).result()
    yield Verdict("The deep Llama's host time with its checks against without", share, at_most=1.03)
    share = statistics.median(_import_share() for _ in range(min(count, 3)))
    yield Verdict("`import torch` with autoload against without", share, at_most=1.1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scaling", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="the other sizes follow this one")
    print(report.verdict_table(list(_verdicts(parser.parse_args().steps))))


if __name__ == "__main__":
    main()
