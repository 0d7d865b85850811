"""Times steps whose host and device are equally busy, against the longer of the two alone.

The layers sleep, as if their Python were slow. The device alone is the same step without sleep, and
the host alone is the same step on tiny tensors. DDP runs on two ranks.
"""

import argparse
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import deferfuse
from bench import machine
from bench.report import verdict_table
from bench.targets import Verdict

_LAYERS, _MOST = 8, 1.25
KINDS = (
    "training",
    "inference",
    "decoding",
    "padded training",
    "DDP training",
    "spmd_safe DDP training",
)


class _Layer(nn.Linear):
    nap = 0.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.nap:
            time.sleep(self.nap)
        return nn.functional.dropout(super().forward(x).tanh(), 0.1, self.training)


def _make_step(kind: str, width: int, rows: int) -> Callable[[], object]:
    model: nn.Module = nn.Sequential(*(_Layer(width, width) for _ in range(_LAYERS))).to("tpu")
    if "DDP" in kind:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(rows, width)
    carried, lengths = [data.to("tpu")], random.Random(0)

    def train() -> float:
        batch = data[: lengths.randint(rows * 3 // 4, rows)] if kind == "padded training" else data
        loss = model(batch.to("tpu")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def infer() -> float:
        carried[0] = model(carried[0] if kind == "decoding" else data.to("tpu"))
        return carried[0].sum().item()

    if "spmd_safe" in kind:
        return torch.tpu.distributed.spmd_safe(train)
    return train if "training" in kind else infer


def _seconds(step: Callable[[], object], nap: float, count: int) -> float:
    _Layer.nap = nap
    step()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = (time.perf_counter() - start) / count
    torch.tpu.synchronize()
    return seconds


def measure(kind: str, width: int, steps: int) -> Verdict:
    torch.manual_seed(0)
    step = _make_step(kind, width, 256)
    _seconds(step, 0, 6 * steps if "padded" in kind else steps)
    nap = _seconds(step, 0, steps) / _LAYERS
    ratios, busy = [], []
    # Or the two models would be padded as one.
    with deferfuse.exact_shapes():
        tiny = _make_step(kind.removeprefix("padded "), 8, 8)
        _seconds(tiny, 0, 2)
    for _ in range(3):
        if dist.is_initialized():
            dist.barrier()
        busy.append(machine.cores_in_use())
        with deferfuse.exact_shapes():
            host = _seconds(tiny, nap, steps)
        device = _seconds(step, 0, steps)
        ratios.append(_seconds(step, nap, steps) / max(host, device))
    machine.warn_if_busy(busy, kind)
    title = f"{kind}, with the host at {1e3 * host:.0f} ms and the device at {1e3 * device:.0f}"
    return Verdict(title, statistics.median(ratios), at_most=_MOST)


def _measure_all(rank: int, kinds: list[str], options: argparse.Namespace, folder: str) -> None:
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    # One line runs the first steps of several models.
    warnings.simplefilter("ignore", deferfuse.RecompileWarning)
    if folder:
        dist.init_process_group("tpu_dist", f"file://{folder}/store", rank=rank, world_size=2)
    verdicts = [measure(kind, options.width, options.steps) for kind in kinds]
    if verdicts and rank == 0:
        print(verdict_table(verdicts), flush=True)
    if folder:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overlap", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=12, help="in each turn")
    options = parser.parse_args()
    _measure_all(0, [kind for kind in options.kinds if "DDP" not in kind], options, "")
    if shared := [kind for kind in options.kinds if "DDP" in kind]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_measure_all, (shared, options, folder), 2)


if __name__ == "__main__":
    main()
