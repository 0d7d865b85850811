"""Runs a JAX function of global, sharded arrays as one replica's function of its own shards.

A region's module has replicas and no partitioner. So the body of a `shard_map` runs on the shards,
with the replicas' own collectives, and anything outside one runs on arrays that are gathered whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive
from jax.sharding import PartitionSpec

from deferfuse.backends.pjrt import collectives

_PLACEMENTS = ("device_put", "sharding_constraint", "reshard", "pvary")
# Only the plain forms can run under a `vmap`.
_PLAIN = {"psum_invariant": lax.psum_p, "all_gather_invariant": lax.all_gather_p}
_COLLECTIVES = (
    *("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter"),
    *_PLAIN,
)


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _axes(spec: PartitionSpec, rank: int) -> list[tuple[str, ...]]:
    """For each axis of an array, the axes of the mesh that divide it."""
    if len(spec) > rank:
        raise ValueError(f"{spec} has too many entries for an array of {rank} axes.")
    return [*map(_names, spec), *[()] * (rank - len(spec))]


@dataclass(frozen=True)
class _Shard:
    array: Array
    spec: PartitionSpec


@dataclass(frozen=True)
class Replica:
    """It belongs to one trace."""

    sizes: dict[str, int]  # of the mesh's axes
    ranks: tuple[int, ...]
    places: Sequence[int]  # of each of those ranks, in the flattened mesh

    @cached_property
    def _coordinates(self) -> dict[str, Any]:
        place: Any = 0
        for position, each in enumerate(self.places if len(self.places) > 1 else ()):
            place += jnp.where(collectives.stands_at(position, self.ranks), each, 0)
        found = jnp.unravel_index(jnp.int32(place), tuple(self.sizes.values()))
        return dict(zip(self.sizes, found, strict=True))

    def _count(self, names: Sequence[str]) -> int:
        return math.prod(self.sizes[name] for name in names)

    def _index(self, names: Sequence[str]) -> Array:
        index = jnp.int32(0)
        for name in names:
            index = index * self.sizes[name] + self._coordinates[name]
        return index

    def _everyones(self, array: Array) -> Array:
        """With the mesh's axes in front."""
        rows = array[None]
        if len(self.places) > 1:
            rows = collectives.all_gather(rows, self.ranks)[np.argsort(self.places)]
        return rows.reshape(*self.sizes.values(), *array.shape)

    def _whole(self, value: Array | _Shard) -> Array:
        if not isinstance(value, _Shard):
            return value
        shape, axes = value.array.shape, _axes(value.spec, value.array.ndim)
        used = [name for name in self.sizes if any(name in each for each in axes)]
        if not used:
            return value.array
        own = tuple(slice(None) if name in used else self._coordinates[name] for name in self.sizes)
        order = [
            at
            for axis, each in enumerate(axes)
            for at in (*map(used.index, each), len(used) + axis)
        ]
        array = self._everyones(value.array)[own].transpose(order)
        return array.reshape(self._whole_shape(shape, value.spec))

    def _whole_shape(self, shape: Sequence[int], spec: PartitionSpec) -> tuple[int, ...]:
        pairs = zip(shape, _axes(spec, len(shape)), strict=True)
        return tuple(size * self._count(names) for size, names in pairs)

    def _shard(self, value: Array | _Shard, spec: PartitionSpec) -> Array:
        if isinstance(value, _Shard) and _axes(value.spec, value.array.ndim) == _axes(
            spec, value.array.ndim
        ):
            return value.array
        array = self._whole(value)
        for axis, names in enumerate(_axes(spec, array.ndim)):
            size, rest = divmod(array.shape[axis], self._count(names))
            if rest:
                raise ValueError(f"{spec} does not divide an array of shape {array.shape}.")
            array = lax.dynamic_slice_in_dim(array, self._index(names) * size, size, axis)
        return array

    def _collective(self, primitive: Primitive, parameters: dict[str, Any], array: Array) -> Array:
        names = _names(parameters.get("axes", parameters.get("axis_name")))
        is_everyone = 1 < self._count(names) == len(self.places)
        if primitive is lax.psum_p and is_everyone and not collectives.are_imagined(self.ranks):
            return collectives.all_reduce(array, "sum", self.ranks)

        usual = {} if primitive is lax.ppermute_p else {"axis_index_groups": None}

        def function(own: Array) -> Any:
            return primitive.bind(own, **usual | parameters)

        # JAX can carry out any of them along the axes of a `vmap`.
        for axis in reversed(self.sizes):
            function = jax.vmap(function, axis_name=axis)
        [result] = jax.tree.leaves(function(self._everyones(array)))
        return jnp.asarray(result[tuple(self._coordinates.values())])

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, parameters = equation.primitive.name, equation.params
        if name in _PLACEMENTS:
            return operands
        if name == "jit":
            return self._evaluate(parameters["jaxpr"].jaxpr, parameters["jaxpr"].consts, operands)
        if name == "shard_map":
            shards = list(map(self._shard, operands, parameters["in_specs"]))
            results = self._evaluate(parameters["jaxpr"], (), shards)
            return list(map(_Shard, results, parameters["out_specs"]))
        if name == "axis_index":
            return [self._index(_names(parameters["axis_name"]))]
        if name in _COLLECTIVES and not parameters.get("axis_index_groups"):
            plain = _PLAIN.get(name, equation.primitive)
            return [self._collective(plain, parameters, each) for each in operands]
        if any(getattr(each, "name", None) in self.sizes for each in equation.effects):
            raise NotImplementedError(
                f"A jax_op's {name} cannot use the axes of its mesh. Only JAX's own collectives "
                "can, outside loops and Pallas kernels."
            )
        primitive = equation.primitive
        made = primitive.bind(*map(self._whole, operands), **primitive.get_bind_params(parameters))
        return made if primitive.multiple_results else [made]

    def _evaluate(
        self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]
    ) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> Any:
            kind = atom.aval
            return jnp.asarray(atom.val, kind.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def run(
        self,
        function: Callable[..., Sequence[Array]],
        shards: Sequence[Array],
        input_specs: Sequence[PartitionSpec],
        output_specs: Sequence[PartitionSpec] | None,
    ) -> list[Array]:
        """With no `output_specs`, a result is divided as its `shard_map` left it."""
        given = list(map(_Shard, shards, input_specs))
        types = (
            jax.ShapeDtypeStruct(self._whole_shape(each.array.shape, each.spec), each.array.dtype)
            for each in given
        )
        closed = jax.make_jaxpr(function)(*types)
        results = self._evaluate(closed.jaxpr, closed.consts, given)
        if output_specs is None:
            return [each.array if isinstance(each, _Shard) else each for each in results]
        if len(output_specs) not in (1, len(results)):
            raise ValueError(f"There are {len(output_specs)} specs for {len(results)} results.")
        return list(map(self._shard, results, [*output_specs] * len(results)))
