"""Data-parallel training as it is written for NCCL: under torchrun, or spawning its ranks."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def train(rank, /, **meeting):
    assert dist.is_nccl_available()
    torch.cuda.set_device(rank)
    dist.init_process_group(backend="nccl", device_id=torch.device("cuda", rank), **meeting)
    torch.manual_seed(0)
    model, rows = nn.Linear(4, 2), torch.randn(2, 8, 4)
    (expected,) = torch.autograd.grad(model(rows).square().mean(), model.weight)
    shared = nn.parallel.DistributedDataParallel(model.cuda(rank), device_ids=[rank])
    shared(rows[rank].to(f"cuda:{rank}")).square().mean().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), expected)
    mesh = dist.init_device_mesh("cuda", (2,))
    dist.all_reduce(count := torch.ones(1, device="cuda"), group=mesh.get_group())
    dist.barrier(device_ids=[rank])
    print("trained on", count.device, "with", int(count), flush=True)
    dist.destroy_process_group()


def spawned(rank, store):
    train(rank, init_method=f"file://{store}", rank=rank, world_size=2)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    else:
        torch.multiprocessing.spawn(spawned, (sys.argv[1],), nprocs=2)
