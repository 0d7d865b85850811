"""FSDP2's options, and the other ways to save and load its weights."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.testing import assert_close

from tests.distributed import ranks
from tests.distributed.framework_checks import (
    follows_the_cpu,
    sharded,
    start,
    tiny_model,
    training,
    whole_mesh,
)


def check_mixed_precision():
    mesh, policy = whole_mesh(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    follows_the_cpu(training(sharded(mesh, mp_policy=policy), mesh), rtol=2e-2)


def check_offloading_to_the_cpu():
    mesh = whole_mesh()
    follows_the_cpu(training(sharded(mesh, offload_policy=CPUOffloadPolicy()), mesh))


def check_a_model_from_the_meta_device_and_rank_0s_weights():
    mesh, weights = whole_mesh(), tiny_model.build(1, "cpu").state_dict()
    model = sharded(mesh, tiny_model.build(1, "meta")).to_empty(device="tpu")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else dict(weights), options=options)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close(whole, dict(weights), check_device=False)


def check_saving_in_the_background():
    folder, mesh = Path(os.environ["TEST_FOLDER"], "background"), whole_mesh()
    model = sharded(mesh)
    saving = checkpoint.async_save(model.state_dict(), checkpoint_id=folder)
    follows_the_cpu(training(model, mesh))
    saving.result()
    expected = tiny_model.build(1, "cpu").state_dict()
    loaded = {name: torch.zeros_like(weight) for name, weight in expected.items()}
    checkpoint.load(loaded, checkpoint_id=folder)
    assert_close(loaded, dict(expected))


def check_fsdp_in_strict_mode():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        mesh = whole_mesh()
        follows_the_cpu(training(sharded(mesh), mesh))


if __name__ == "__main__":
    ranks.run_checks(globals(), start)
