"""Ray Train with DDP on four chips: python examples/distributed/train_ray_trainer.py FOLDER

Needs `pip install ".[ray]" "ray[train]"`. Run again with more `--steps`, it resumes.
"""

import os
import tempfile
from pathlib import Path

import local_ray
import ray.train.torch
import tiny_model
import torch
import torch.distributed as dist
from ray import train

CHIPS = 4


def work(options: dict[str, int]) -> None:
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    model = train.torch.prepare_model(tiny_model.build(options["layers"], "cpu"))
    optimizer, first = tiny_model.optimizer_for(model), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, first = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    mesh = dist.init_device_mesh("tpu", (dist.get_world_size(),))
    losses = list(tiny_model.train(model, optimizer, range(first, options["steps"]), mesh))
    with tempfile.TemporaryDirectory() as folder:
        state = model.state_dict(), optimizer.state_dict(), options["steps"]
        torch.save(state, Path(folder, "state.pt"))
        is_first = train.get_context().get_world_rank() == 0
        train.report({"losses": losses}, train.Checkpoint(folder) if is_first else None)


def main() -> None:
    parser = tiny_model.command_line(__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    # A cluster that starts after this inherits the variables.
    torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=CHIPS)
    local_ray.start(CHIPS + 1, CHIPS)
    trainer = train.torch.TorchTrainer(
        work,
        train_loop_config={"steps": options.steps, "layers": options.layers},
        scaling_config=train.ScalingConfig(
            num_workers=CHIPS,
            use_tpu=True,
            resources_per_worker={"TPU": 1},
            topology=os.environ["TPU_TOPOLOGY"],
            accelerator_type="TPU-" + os.environ["TPU_ACCELERATOR_TYPE"].split("-")[0].upper(),
        ),
        run_config=train.RunConfig(name="tiny", storage_path=str(options.folder.resolve())),
    )
    for loss in trainer.fit().metrics["losses"]:
        print(f"loss {loss:.6f}")
    ray.shutdown()


if __name__ == "__main__":
    main()
