"""FSDP2: torchrun --nproc_per_node=4 examples/distributed/train_fsdp.py"""

from collections.abc import Iterator

import tiny_model
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard


def sharded(model: nn.Sequential, mesh: DeviceMesh, **options: object) -> nn.Module:
    for block in model[1:-1]:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def run(steps: int, layers: int) -> Iterator[float]:
    mesh = DeviceMesh("tpu", torch.tpu.distributed.topology_aware_mesh((dist.get_world_size(),)))
    model = sharded(tiny_model.build(layers), mesh)
    return tiny_model.train(model, tiny_model.optimizer_for(model), range(steps), mesh)


if __name__ == "__main__":
    tiny_model.main(run, tiny_model.command_line(__doc__))
