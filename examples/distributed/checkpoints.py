"""Trains under FSDP2 and saves. Run again, it resumes, with any number of ranks.

torchrun --nproc_per_node=4 examples/distributed/checkpoints.py saved
torchrun --nproc_per_node=2 examples/distributed/checkpoints.py saved
"""

from collections.abc import Iterator
from pathlib import Path

import tiny_model
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from train_fsdp import sharded


def run(steps: int, layers: int, folder: Path) -> Iterator[float]:
    mesh = dist.init_device_mesh("tpu", (dist.get_world_size(),))
    model = sharded(tiny_model.build(layers), mesh)
    optimizer = tiny_model.optimizer_for(model)

    def state_at(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "step": step}

    first = 0
    if (folder / ".metadata").exists():
        # Each rank reads only what its own shards need.
        checkpoint.load(state := state_at(0), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"]
        )
        first = state["step"]
    yield from tiny_model.train(model, optimizer, range(first, first + steps), mesh)
    checkpoint.save(state_at(first + steps), checkpoint_id=folder)


if __name__ == "__main__":
    parser = tiny_model.command_line(__doc__)
    parser.add_argument("folder", type=Path)
    tiny_model.main(run, parser)
