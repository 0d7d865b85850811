"""`python -m bench.collectives`: all_reduce and a DDP step, beside torch's gloo on the CPU.

Both run in the same ranks and take turns. A time is the median, over rounds, of rank 0's mean.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import deferfuse
from bench import models

TARGET = 1.1
Run = Callable[[], object]


def _time(runs: dict[str, Run], rounds: int, repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            torch.tpu.synchronize()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(each) for name, each in times.items()}


def _all_reduce_rows(gloo: dist.ProcessGroup, rounds: int) -> Iterator[str]:
    def reduce(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> None:
        dist.all_reduce(tensor, group=group)
        if not tensor.is_cpu:
            torch.tpu.synchronize()

    for label, size, repeats in (("16 B", 16, 50), ("1 MiB", 2**20, 20), ("32 MiB", 2**25, 2)):
        host, device = torch.ones(size // 4), torch.ones(size // 4).to("tpu")
        runs = {"gloo": partial(reduce, host, gloo), "tpu": partial(reduce, device, None)}
        _time(runs, 1, 1)
        torch.testing.assert_close(device.cpu(), host)
        host.zero_(), device.zero_()
        times = _time(runs, rounds, repeats)
        cells = [
            f"{seconds * 1e3:.2f} ms" + f", {size / seconds / 1e9:.2f} GB/s" * (size > 16)
            for seconds in times.values()
        ]
        ratio = times["tpu"] / times["gloo"]
        yield f"| all_reduce, {label} | {' | '.join(cells)} | {ratio:.2f} | |"


class _Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.decoder, self.layers = models.Decoder(layers, width, 4, 1024), layers

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.decoder(tokens, positions, [None] * self.layers).flatten(0, 1)


def _step(model: nn.Module, batch: list[torch.Tensor], device: str, group: object) -> Run:
    wrapped = DistributedDataParallel(copy.deepcopy(model).to(device), process_group=group)
    optimizer = torch.optim.AdamW(wrapped.parameters(), foreach=True)
    inputs, targets = (each.to(device) for each in batch)

    def step() -> torch.Tensor:
        loss = nn.functional.cross_entropy(wrapped(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _ddp_rows(
    label: str, model: nn.Module, batch: list[torch.Tensor], gloo: dist.ProcessGroup, rounds: int
) -> Iterator[str]:
    fused = torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE)(lambda run: run())
    runs = {
        "gloo": _step(model, batch, "cpu", gloo),
        "DeferAndFuse": partial(fused, _step(model, batch, "tpu", None)),
        "spmd_safe": torch.tpu.distributed.spmd_safe(_step(model, batch, "tpu", None)),
    }
    # DDP rebuilds its buckets in the second step.
    losses = {name: [float(run()) for _ in range(4)] for name, run in runs.items()}
    for own in losses.values():
        torch.testing.assert_close(own, losses["gloo"], rtol=1e-3, atol=0)
    with deferfuse.no_recompile():
        times = _time(runs, rounds, 5)
    baseline = times.pop("gloo")
    for name, seconds in times.items():
        verdict = "met" if seconds <= TARGET * baseline else "missed"
        yield (
            f"| DDP step, {label}, {name} | {baseline * 1e3:.1f} ms | {seconds * 1e3:.1f} ms | "
            f"{seconds / baseline:.2f} | {TARGET}: {verdict} |"
        )


def _rank(rank: int, size: int, folder: str, rounds: int, models_wanted: list[str]) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    dist.init_process_group("tpu_dist", f"file://{folder}/store", rank=rank, world_size=size)
    # One line runs the first steps of several models.
    warnings.simplefilter("ignore", deferfuse.RecompileWarning)
    gloo = dist.new_group(backend="gloo")
    rows = list(_all_reduce_rows(gloo, rounds))
    torch.manual_seed(rank)
    if "mlp" in models_wanted:
        batch = [torch.randn(64, 512), torch.randint(10, (64,))]
        rows += _ddp_rows("MLP", models.mlp(512), batch, gloo, rounds)
    if "transformer" in models_wanted:
        batch = [torch.randint(1024, (4, 64)), torch.randint(1024, (256,))]
        rows += _ddp_rows("transformer", _Transformer(256, 2), batch, gloo, rounds)
    if rank == 0:
        platform = torch.tpu.get_device_properties().platform
        print(f"\n| {size} ranks | gloo | tpu_dist on {platform} | Ratio | Target |")
        print("\n".join(["|---|---|---|---|---|", *rows]))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    choices = ["mlp", "transformer"]
    parser.add_argument("--models", nargs="*", choices=choices, default=choices)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, folder, options.rounds, options.models
        torch.multiprocessing.spawn(_rank, arguments, options.ranks)


if __name__ == "__main__":
    main()
