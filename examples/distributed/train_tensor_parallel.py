"""Tensor parallelism: torchrun --nproc_per_node=4 examples/distributed/train_tensor_parallel.py"""

from collections.abc import Iterator

import tiny_model
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def parallelized(model: nn.Sequential, mesh: DeviceMesh) -> nn.Sequential:
    for block in model[1:-1]:
        plan = {
            **{name: ColwiseParallel() for name in ("query", "key", "value")},
            "out": RowwiseParallel(),
            # The hidden layer's shards are uneven. Only a DTensor knows their whole size.
            "up": ColwiseParallel(use_local_output=False),
            "down": RowwiseParallel(),
        }
        parallelize_module(block, mesh, plan)
    return model


def run(steps: int, layers: int) -> Iterator[float]:
    mesh = dist.init_device_mesh("tpu", (dist.get_world_size(),))
    model = parallelized(tiny_model.build(layers), mesh)
    return tiny_model.train(model, tiny_model.optimizer_for(model), range(steps))


if __name__ == "__main__":
    tiny_model.main(run, tiny_model.command_line(__doc__))
