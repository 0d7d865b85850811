"""DDP in Ray actors, on a cluster of this machine: python examples/distributed/train_ray.py

Needs `pip install ".[ray]"`.
"""

import os
import tempfile
from pathlib import Path
from unittest import mock

# Ray reads these as it is imported: send no usage reports, and listen on loopback alone.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
# deferfuse gives each rank its chip.
os.environ["RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS"] = "1"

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


def start_cluster(size: int) -> None:
    # Even with the dashboard and usage reports off, Ray's API server asks three clouds' metadata
    # servers where it is. So does its search for TPUs, unless it is told that it has none.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
            num_cpus=size,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=2**27,
        )


def main() -> None:
    parser = tiny_model.command_line(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    # A cluster that starts after this inherits the variables.
    torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=options.workers)
    start_cluster(options.workers)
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
