"""StableHLO's collectives as JAX functions. A module that holds one has a replica for each rank.

The module names no rank and no device: replica n runs on the nth device that it is loaded for.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from deferfuse.compat.jax_internals import hlo, ir, mlir

_COMBINERS = {"sum": hlo.add, "product": hlo.multiply, "min": hlo.minimum, "max": hlo.maximum}


def _integer(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def _table(rows: list[list[int]]) -> Any:
    array: Any = np.array(rows, np.int64)
    return ir.DenseIntElementsAttr.get(array)


def _everyone(count: int) -> Any:
    return _table([list(range(count))])


def _combining(operation: Any, combiner: str) -> Any:
    scalar = ir.RankedTensorType.get([], operation.results[0].type.element_type)
    block = operation.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        hlo.return_([_COMBINERS[combiner](*block.arguments)])
    return operation


def _primitive(emit: Callable[..., Any]) -> Primitive:
    def lower(context: Any, *operands: Any, result: Any, count: int, **options: Any) -> Any:
        module = context.module_context.module
        module.operation.attributes["mhlo.num_replicas"] = _integer(count, 32)
        element = mlir.dtype_to_ir_type(result.dtype)
        kind = ir.RankedTensorType.get(list(result.shape), element)
        return emit(kind, *operands, count=count, **options).results

    primitive = Primitive(emit.__name__.lstrip("_"))
    primitive.def_abstract_eval(lambda *operands, result, **options: result)
    mlir.register_lowering(primitive, lower)
    return primitive


@_primitive
def _replica(kind: Any, *, count: int) -> Any:
    return hlo.ReplicaIdOp()


@_primitive
def _all_reduce(kind: Any, operand: Any, *, count: int, combiner: str) -> Any:
    return _combining(hlo.AllReduceOp([kind], [operand], _everyone(count)), combiner)


@_primitive
def _reduce_scatter(kind: Any, operand: Any, *, count: int, combiner: str) -> Any:
    return _combining(hlo.ReduceScatterOp(kind, operand, _integer(0), _everyone(count)), combiner)


@_primitive
def _all_gather(kind: Any, operand: Any, *, count: int) -> Any:
    return hlo.AllGatherOp([kind], [operand], _integer(0), _everyone(count))


@_primitive
def _all_to_all(kind: Any, operand: Any, *, count: int) -> Any:
    return hlo.AllToAllOp([operand], _integer(0), _integer(0), _integer(count), _everyone(count))


@_primitive
def _permute(kind: Any, operand: Any, *, count: int, source: int, target: int) -> Any:
    return hlo.CollectivePermuteOp(operand, _table([[source, target]]))


def _call(primitive: Primitive, array: Array, rows: int | None = None, **options: Any) -> Array:
    shape = array.shape if rows is None else (rows, *array.shape[1:])
    result: Array = primitive.bind(
        array, result=jax.core.ShapedArray(shape, array.dtype), **options
    )
    return result


def replica(count: int) -> Array:
    result: Array = _replica.bind(result=jax.core.ShapedArray((), np.uint32), count=count)
    return result


def all_reduce(array: Array, combiner: str, count: int) -> Array:
    return _call(_all_reduce, array, count=count, combiner=combiner)


def reduce_scatter(array: Array, combiner: str, count: int) -> Array:
    return _call(_reduce_scatter, array, len(array) // count, count=count, combiner=combiner)


def all_gather(array: Array, count: int) -> Array:
    return _call(_all_gather, array, len(array) * count, count=count)


def all_to_all(array: Array, count: int) -> Array:
    return _call(_all_to_all, array, count=count)


def permute(array: Array, source: int, target: int, count: int) -> Array:
    """Replica `target` gets the array of replica `source`, and the others get zeros."""
    return _call(_permute, array, count=count, source=source, target=target)
