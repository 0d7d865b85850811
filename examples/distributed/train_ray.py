"""DDP in Ray actors, on a cluster of this machine: python examples/distributed/train_ray.py

Needs `pip install ".[ray]"`.
"""

import tempfile
from pathlib import Path

import local_ray
import ray
import tiny_model
import torch
import torch.distributed as dist


class Worker:
    def __init__(self, rank: int, size: int, store: str) -> None:
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        dist.init_process_group("tpu_dist", init_method=store, rank=rank, world_size=size)

    def train(self, steps: int, layers: int) -> list[float]:
        import train_ddp

        return list(train_ddp.run(steps, layers))

    def leave(self) -> None:
        dist.destroy_process_group()


def main() -> None:
    parser = tiny_model.command_line(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    # A cluster that starts after this inherits the variables.
    torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=options.workers)
    local_ray.start(options.workers)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        actor = ray.remote(Worker)
        workers = [actor.remote(rank, options.workers, store) for rank in range(options.workers)]
        losses = ray.get([each.train.remote(options.steps, options.layers) for each in workers])
        ray.get([each.leave.remote() for each in workers])
    ray.shutdown()
    for loss in losses[0]:
        print(f"loss {loss:.6f}")


if __name__ == "__main__":
    main()
