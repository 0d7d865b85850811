"""DDP: torchrun --nproc_per_node=2 examples/distributed/train_ddp.py"""

from collections.abc import Iterator

import tiny_model
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def run(steps: int, layers: int) -> Iterator[float]:
    mesh = dist.init_device_mesh("tpu", (dist.get_world_size(),))
    model = DistributedDataParallel(tiny_model.build(layers))
    return tiny_model.train(model, tiny_model.optimizer_for(model), range(steps), mesh)


if __name__ == "__main__":
    tiny_model.main(run, tiny_model.command_line(__doc__))
