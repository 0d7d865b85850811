"""The examples, and more of FSDP2 and DTensor, against one process on the CPU."""

import sys
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import deferfuse
from tests.distributed import ranks

EXAMPLES = ranks.ROOT / "examples/distributed"
sys.path.append(str(EXAMPLES))

import tiny_model  # noqa: E402

STEPS = 6


@cache
def cpu_losses(steps=STEPS):
    model = tiny_model.build(1, "cpu")
    optimizer = tiny_model.optimizer_for(model)
    losses = list(tiny_model.train(model, optimizer, range(steps), device="cpu"))
    assert losses[-1] < 0.9 * losses[0]
    return losses


def follows_the_cpu(training, rtol=1e-3):
    losses, compiles = [], []
    for loss in training:
        losses.append(loss)
        compiles.append(deferfuse.stats().compiles)
    assert_close(losses, cpu_losses(), rtol=rtol, atol=0)
    assert compiles[2] == compiles[-1], f"{compiles}\n{deferfuse.explain()}"
    assert deferfuse.stats().launches > STEPS


def whole_mesh():
    return DeviceMesh("tpu", torch.tpu.distributed.topology_aware_mesh((dist.get_world_size(),)))


def square():
    layout = torch.tpu.distributed.topology_aware_mesh((2, dist.get_world_size() // 2))
    return DeviceMesh("tpu", layout, mesh_dim_names=("outer", "inner"))


def sharded(mesh, model=None, **options):
    import train_fsdp

    return train_fsdp.sharded(model or tiny_model.build(1), mesh, **options)


def training(model, data_mesh):
    return tiny_model.train(model, tiny_model.optimizer_for(model), range(STEPS), data_mesh)


def check_the_sum_of_ranks():
    tensor = torch.ones(4, 4, device="tpu") * (dist.get_rank() + 1)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [[sum(range(dist.get_world_size() + 1))] * 4] * 4


def check_fsdp():
    import train_fsdp

    follows_the_cpu(train_fsdp.run(STEPS, 1))


def check_tensor_parallelism():
    import train_tensor_parallel

    assert tiny_model.HIDDEN % dist.get_world_size()
    follows_the_cpu(train_tensor_parallel.run(STEPS, 1))


def check_hybrid_sharding():
    follows_the_cpu(training(sharded(square()), whole_mesh()))


def check_fsdp_around_tensor_parallelism():
    from train_tensor_parallel import parallelized

    mesh = square()
    model = sharded(mesh["outer"], parallelized(tiny_model.build(1), mesh["inner"]))
    follows_the_cpu(training(model, mesh["outer"]))


def check_resharding_uneven_and_empty_shards():
    mesh = whole_mesh()
    for shape in [(5, 3), (1, 3)]:
        whole = torch.randn(shape)
        sharded = distribute_tensor(whole.to("tpu"), mesh, [Shard(0)])
        assert_close(sharded.full_tensor().cpu(), whole)
        assert_close(sharded.redistribute(mesh, [Shard(1)]).full_tensor().cpu(), whole)
        parts = DTensor.from_local(whole.to("tpu") / mesh.size(), mesh, [Partial()])
        assert_close(parts.redistribute(mesh, [Shard(0)]).full_tensor().cpu(), whole)


def check_random_shards_differ_and_replicas_agree():
    mesh, size = whole_mesh(), dist.get_world_size()
    for placement, distinct in [(Shard(0), size), (Replicate(), 1)]:
        tensor = distribute_tensor(torch.zeros(size, 64, device="tpu"), mesh, [placement])
        draws = [tensor.normal_().to_local().flatten().tolist() for _ in range(2)]
        dist.all_gather_object(gathered := [None] * size, draws)
        numbers = {number for each in gathered for draw in each for number in draw}
        assert len(numbers) == 2 * distinct * len(draws[0])


def start():
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    ranks.init()


if __name__ == "__main__":
    ranks.run_checks(globals(), start)
