"""The collectives of `torch.tpu.ops`, and `jax_op`s over a mesh. For an even world size."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.distributed import ranks
from tests.distributed.collective_checks import data

ops, pallas = torch.tpu.ops, torch.tpu.pallas


def everyones(*shape):
    return [data(rank, *shape) for rank in range(dist.get_world_size())]


def check_gathering_and_scattering_along_any_axis():
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = everyones(3, 2 * size)

    def function(own):
        return ops.all_gather_dim(own, -1), ops.reduce_scatter_dim(own, 1, reduce_op="max")

    expected = torch.cat(parts, 1), torch.stack(parts).amax(0).chunk(size, 1)[rank]
    for each in (function, torch.compile(function, fullgraph=True)):
        assert_close(each(parts[rank].to("tpu")), expected, check_device=False)
    with pytest.raises(ValueError, match="does not divide"):
        ops.reduce_scatter_dim(parts[rank].to("tpu"), 0)


def check_ragged_all_to_all():
    rank, size = dist.get_rank(), dist.get_world_size()
    parts, every = everyones(3 * size, 2), torch.arange(size)
    counts = (every[:, None] + 2 * every) % 3  # from a row's rank to a column's
    expected, used = torch.full((3 * size, 2), 9.0), torch.zeros(3 * size, 2)
    for other in range(size):
        count = counts[other, rank]
        expected[3 * other :][:count] = parts[other][3 * rank :][:count]
        used[3 * other :][: counts[rank, other]] = other + 1
    operand = parts[rank].to("tpu").requires_grad_()
    tables = 3 * every, counts[rank], torch.full((size,), 3 * rank), counts[:, rank]
    tables = [each.to("tpu", torch.int32) for each in tables]
    output, name = torch.full_like(operand, 9), dist.group.WORLD.group_name
    result = ops.ragged_all_to_all(operand, output, *tables, name)
    (result.sum() * (rank + 1)).backward()
    assert_close((result, operand.grad), (expected, used), check_device=False)
    with pytest.raises(IndexError):
        ops.ragged_all_to_all(operand, output, *tables[:3], tables[3] + 1, name).cpu()


def check_send_and_recv_of_lists():
    rank = dist.get_rank()
    tensors = [data(rank, 2).to("tpu"), data(rank, 3, 1).to("tpu")]
    (ops.recv(tensors, rank - 1, 7) if rank % 2 else ops.send(tensors, rank + 1, 7)).wait()
    sender = rank - rank % 2
    assert_close(tensors, [data(sender, 2), data(sender, 3, 1)], check_device=False)


def check_a_jax_op_over_a_mesh():
    import jax
    from jax import lax
    from jax.sharding import PartitionSpec as P

    rank, size = dist.get_rank(), dist.get_world_size()
    mesh, parts = pallas.get_pallas_mesh("x"), everyones(size, 3)

    def body(own):
        shifted = lax.ppermute(own, "x", [(at, (at + 1) % size) for at in range(size)])
        row = lax.psum_scatter(own, "x", tiled=True)
        return (
            lax.psum(own, "x") + shifted * lax.axis_index("x") + row + lax.all_gather(own, "x")[0]
        )

    @pallas.jax_op("mesh::mixed", mesh=mesh, input_partition_specs=(P("x"),))
    def mixed(rows: jax.Array) -> jax.Array:
        return jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(rows)

    specs = {"input_partition_specs": (("x",),), "output_partition_specs": P(None, "x")}

    @pallas.jax_op("mesh::transposed", mesh=mesh, **specs)
    def transposed(rows: jax.Array) -> jax.Array:
        return rows.cumsum(0).T

    own, total = parts[rank].to("tpu"), sum(parts)
    expected = total + parts[rank - 1] * rank + total[rank] + parts[0]
    for each in (mixed, torch.compile(mixed)):
        assert_close(each(own).cpu(), expected)
    assert_close(transposed(own).cpu(), torch.cat(parts).cumsum(0).T.chunk(size, 1)[rank])
    with pytest.raises(ValueError, match="mesh_shape"):
        pallas.get_pallas_mesh(("x", "y"))


def check_a_mesh_of_two_axes():
    import jax
    from jax.sharding import PartitionSpec as P

    rank, size = dist.get_rank(), dist.get_world_size()
    mesh, parts = pallas.get_pallas_mesh(("x", "y"), (2, size // 2)), everyones(2, 3)

    @pallas.jax_op("mesh::summed", mesh=mesh, input_partition_specs=[P("x", "y")])
    def summed(rows: jax.Array) -> jax.Array:
        specs = {"in_specs": P("x", "y"), "out_specs": P(None, "y")}
        return jax.shard_map(lambda own: jax.lax.psum(own, "x"), mesh=mesh, **specs)(rows) + 1

    whole = torch.cat([parts[at] + parts[at + size // 2] for at in range(size // 2)], 1) + 1
    assert_close(summed(parts[rank].to("tpu")).cpu(), whole)


if __name__ == "__main__":
    ranks.run_checks(globals(), lambda: ranks.init("tpu"))
