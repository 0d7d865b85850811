"""Lays ranks out so that those who talk most are neighbours on the slice."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deferfuse.backends.tpu import slices


def _ascending(ranks: torch.Tensor) -> torch.Tensor:
    """DeviceMesh sorts each group's ranks, and DTensor mixes shards up if that moves any."""
    for axis in reversed(range(ranks.dim())):
        lowest = ranks.movedim(axis, 0).reshape(ranks.size(axis), -1).amin(1)
        ranks = ranks.index_select(axis, lowest.argsort())
    # Moving whole planes kept every group together. This breaks one up only if that was not enough.
    for axis in reversed(range(ranks.dim())):
        ranks = ranks.sort(axis).values
    return ranks


def lay_out(shape: Sequence[int], devices: Sequence[Any], contiguous: bool = False) -> torch.Tensor:
    """`devices` holds each rank's."""
    from jax.experimental import mesh_utils

    rank_of = {device.id: rank for rank, device in enumerate(devices)}
    in_order = sorted(devices, key=operator.attrgetter("id"))
    mesh = mesh_utils.create_device_mesh(
        shape, in_order, contiguous_submeshes=contiguous, allow_split_physical_axes=True
    )
    ranks = torch.tensor([rank_of[device.id] for device in mesh.flat], device="cpu")
    return _ascending(ranks.view(*shape))


def topology_aware_mesh(
    mesh_shape: Sequence[int],
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> torch.Tensor:
    """A CPU tensor of all ranks, for `DeviceMesh("tpu", ranks)`. Put the busiest axis last.

    An axis of the slice is split wherever the shape needs that, allowed or not.
    """
    if not dist.is_initialized():
        raise RuntimeError("The process group must be initialized before topology_aware_mesh.")
    size = dist.get_world_size()
    try:
        shape = [operator.index(length) for length in mesh_shape]
    except TypeError:
        raise TypeError(f"mesh_shape must be a sequence of integers, not {mesh_shape!r}.") from None
    if min(shape, default=0) < 1 or math.prod(shape) != size:
        raise ValueError(f"mesh_shape {tuple(shape)} must be positive sizes of product {size}.")
    if dcn_mesh_shape is not None and list(dcn_mesh_shape) != [1] * len(shape):
        raise ValueError(
            f"dcn_mesh_shape must be {(1,) * len(shape)}, not {dcn_mesh_shape!r}: a job has one "
            "slice, and several are not supported."
        )
    from deferfuse.distributed import alone, group

    if size == 1 or not (alone.job_size or slices.attached_chips()[0]):
        return torch.arange(size, device="cpu").view(shape)
    from deferfuse.backends.offline import targets
    from deferfuse.backends.pjrt import client, cluster

    if (world := group.current_world()) is None or world.names != list(range(size)):
        raise RuntimeError("topology_aware_mesh needs a tpu_dist group of all ranks, in order.")
    world.open()
    if not alone.job_size:
        ranks = lay_out(shape, cluster.devices_of(range(size)), contiguous_submeshes)
    elif (target := client.planned_target()) in targets.TPUS:
        ranks = lay_out(shape, targets.first_devices(target, size), contiguous_submeshes)
    else:
        ranks = torch.arange(size, device="cpu").view(shape)
    for axis, length in enumerate(shape):
        cluster.note_groups(ranks.movedim(axis, -1).reshape(-1, length).tolist())
    return ranks
