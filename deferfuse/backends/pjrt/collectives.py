"""StableHLO's collectives as JAX functions. A module that holds one has a replica for each rank.

The module names no device: replica n runs on the nth device that it is loaded for. Where the other
ranks are only imagined, each collective gives what it would if they all had this one's values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from deferfuse.backends.pjrt import cluster
from deferfuse.backends.pjrt.cluster import Ranks, Replicas
from deferfuse.compat.jax_internals import hlo, ir, mlir

Groups = tuple[Ranks, ...]

_COMBINERS = {"sum": hlo.add, "product": hlo.multiply, "min": hlo.minimum, "max": hlo.maximum}


def _integer(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def _table(rows: Sequence[Sequence[int]]) -> Any:
    array: Any = np.array(rows, np.int64)
    return ir.DenseIntElementsAttr.get(array)


def _combining(operation: Any, combiner: str) -> Any:
    scalar = ir.RankedTensorType.get([], operation.results[0].type.element_type)
    block = operation.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        hlo.return_([_COMBINERS[combiner](*block.arguments)])
    return operation


def _primitive(emit: Callable[..., Any]) -> Primitive:
    def lower(context: Any, *operands: Any, result: Any, replicas: Replicas, **options: Any) -> Any:
        module = context.module_context.module
        module.operation.attributes["mhlo.num_replicas"] = _integer(len(replicas.ranks), 32)
        element = mlir.dtype_to_ir_type(result.dtype)
        kind = ir.RankedTensorType.get(list(result.shape), element)
        return emit(kind, *operands, groups=replicas.groups, **options).results

    primitive = Primitive(emit.__name__.lstrip("_"))
    primitive.def_abstract_eval(lambda *operands, result, **options: result)
    mlir.register_lowering(primitive, lower)
    return primitive


@_primitive
def _replica(kind: Any, *, groups: Groups) -> Any:
    return hlo.ReplicaIdOp()


@_primitive
def _all_reduce(kind: Any, operand: Any, *, groups: Groups, combiner: str) -> Any:
    return _combining(hlo.AllReduceOp([kind], [operand], _table(groups)), combiner)


@_primitive
def _reduce_scatter(kind: Any, operand: Any, *, groups: Groups, combiner: str) -> Any:
    return _combining(hlo.ReduceScatterOp(kind, operand, _integer(0), _table(groups)), combiner)


@_primitive
def _all_gather(kind: Any, operand: Any, *, groups: Groups) -> Any:
    return hlo.AllGatherOp([kind], [operand], _integer(0), _table(groups))


@_primitive
def _all_to_all(kind: Any, operand: Any, *, groups: Groups) -> Any:
    count = _integer(len(groups[0]))
    return hlo.AllToAllOp([operand], _integer(0), _integer(0), count, _table(groups))


@_primitive
def _permute(kind: Any, operand: Any, *, groups: Groups, pair: tuple[int, int]) -> Any:
    return hlo.CollectivePermuteOp(operand, _table([pair]))


def _call(
    primitive: Primitive, array: Array, ranks: Ranks, rows: int | None = None, **options: Any
) -> Array:
    shape = array.shape if rows is None else (rows, *array.shape[1:])
    kind, replicas = jax.core.ShapedArray(shape, array.dtype), cluster.replicas_of(ranks)
    result: Array = primitive.bind(array, result=kind, replicas=replicas, **options)
    return result


def are_imagined(ranks: Ranks) -> bool:
    """Then there is no `all_reduce` and no `reduce_scatter`, and this process comes first."""
    return not cluster.replicas_of(ranks).ranks


def stands_at(position: int, ranks: Ranks) -> Array:
    """Whether this replica has that position in its group."""
    if are_imagined(ranks):
        return jnp.asarray(position == 0)
    replicas = cluster.replicas_of(ranks)
    own = _replica.bind(result=jax.core.ShapedArray((), np.uint32), replicas=replicas)
    return jnp.any(own == np.array([group[position] for group in replicas.groups], np.uint32))


def all_reduce(array: Array, combiner: str, ranks: Ranks) -> Array:
    return _call(_all_reduce, array, ranks, combiner=combiner)


def reduce_scatter(array: Array, combiner: str, ranks: Ranks) -> Array:
    return _call(_reduce_scatter, array, ranks, len(array) // len(ranks), combiner=combiner)


def all_gather(array: Array, ranks: Ranks) -> Array:
    if are_imagined(ranks):
        return jnp.concatenate([array] * len(ranks))
    return _call(_all_gather, array, ranks, len(array) * len(ranks))


def all_to_all(array: Array, ranks: Ranks) -> Array:
    if are_imagined(ranks):
        return all_gather(array[: len(array) // len(ranks)], ranks)
    return _call(_all_to_all, array, ranks)


def permute(array: Array, source: int, target: int, ranks: Ranks) -> Array:
    """The rank at position `target` gets the array of that at `source`, and the others zeros."""
    if are_imagined(ranks):
        return jnp.zeros_like(array)
    replica_of = cluster.replicas_of(ranks).ranks.index
    return _call(
        _permute, array, ranks, pair=(replica_of(ranks[source]), replica_of(ranks[target]))
    )
