"""Collectives. `ranks` are the processes that take part, and a root is a position among them.

No lowering knows its own rank, so that every rank builds the same module.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import collectives
from deferfuse.backends.pjrt.cluster import Ranks
from deferfuse.compat.torch_internals import Op
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import dtypes
from deferfuse.ops.dtypes import BOOL, BYTE, FLOAT64
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Shapes, lowering

EVERYONE = -1
_LOCAL_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "product": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "band": jnp.bitwise_and,
    "bor": jnp.bitwise_or,
    "bxor": jnp.bitwise_xor,
}
_FOR_BOOLS = {"sum": "max", "avg": "max", "bor": "max", "product": "min", "band": "min"}


def _define(name: str, parameters: str) -> Op:
    return define(f"{name}({parameters}, *, int[] ranks) -> ()", lambda *values, **keywords: None)


_IN_PLACE, _OUT_OF_PLACE = "Tensor(a!)[] tensors", "Tensor(a!)[] outputs, Tensor[] inputs"
ALL_REDUCE = _define("all_reduce", f"{_IN_PLACE}, str combiner, int root")
BROADCAST = _define("broadcast", f"{_IN_PLACE}, int root")
TRANSFER = _define("transfer", f"{_IN_PLACE}, int source")
ALL_GATHER = _define("all_gather", _OUT_OF_PLACE)
ALL_TO_ALL = _define("all_to_all", _OUT_OF_PLACE)
REDUCE_SCATTER = _define("reduce_scatter", f"{_OUT_OF_PLACE}, str combiner")

_collective = partial(lowering, effect=True, shapes=Shapes.META, shape_only={"outputs"})


def _moved(move: Callable[[Array], Array], array: Array) -> Array:
    """Apply `move` to a form of the array that every platform sends bit for bit."""
    if dtypes.is_complex(array.dtype):
        parts = _moved(move, jnp.stack([lax.real(array), lax.imag(array)], axis=-1))
        return lax.complex(parts[..., 0], parts[..., 1])
    if array.dtype == BOOL:
        return move(array.astype(BYTE)) != 0
    if dtypes.is_floating(array.dtype) and array.dtype.itemsize < 4:
        return _as_bits(move, array)
    return move(array)


def _as_bits(move: Callable[[Array], Array], array: Array) -> Array:
    bits = lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))
    return lax.bitcast_convert_type(move(bits), array.dtype)


def _gathered(array: Array, ranks: Ranks) -> Array:
    return _moved(partial(collectives.all_gather, ranks=ranks), jnp.atleast_1d(array))


def _exchanged(array: Array, ranks: Ranks) -> Array:
    return _moved(partial(collectives.all_to_all, ranks=ranks), _in_rows(array, len(ranks)))


def _in_rows(array: Array, count: int) -> Array:
    """The array, with a first axis that divides among the ranks."""
    return array if array.ndim and len(array) % count == 0 else array.reshape(-1)


def _reduced(array: Array, combiner: str, ranks: Ranks, scatter: bool) -> Array:
    dtype, count = array.dtype, len(ranks)
    if dtype == BOOL:
        as_bytes = array.astype(BYTE)
        return _reduced(as_bytes, _FOR_BOOLS.get(combiner, combiner), ranks, scatter) != 0
    if combiner == "avg":
        total = _reduced(array, "sum", ranks, scatter)
        if dtypes.is_inexact(dtype):
            return dtypes.widen(total) / count
        return lax.div(total, jnp.asarray(count, dtype))
    if dtypes.is_complex(dtype) and combiner == "sum":
        return _moved(partial(_reduced, combiner="sum", ranks=ranks, scatter=scatter), array)
    if dtypes.is_floating(dtype) and dtype.itemsize == 1:
        array = dtypes.widen(array)
    # A TPU emulates 64 bits and can only add them across chips, and no platform has the rest.
    is_native = not collectives.are_imagined(ranks) and (
        combiner == "sum" or (combiner in ("product", "min", "max") and array.dtype.itemsize < 8)
    )
    if is_native and scatter and dtype.itemsize < 8:
        return collectives.reduce_scatter(_in_rows(array, count), combiner, ranks)
    if is_native and not scatter:
        return collectives.all_reduce(array, combiner, ranks)
    rows = _in_rows(array, count) if scatter else array[None]
    parts = jnp.split((_exchanged if scatter else _gathered)(rows, ranks), count)
    return reduce(_LOCAL_COMBINERS[combiner], parts)


@_collective(ALL_REDUCE)
def all_reduce(tensors: list[Array], combiner: str, root: int, *, ranks: Ranks) -> list[Array]:
    """With a root, the other ranks keep what they had."""
    results = []
    for array in tensors:
        total = _reduced(array, combiner, ranks, scatter=False)
        total = dtypes.cast(total, array.dtype).reshape(array.shape)
        if root != EVERYONE:
            total = jnp.where(collectives.stands_at(root, ranks), total, array)
        results.append(total)
    return results


@_collective(BROADCAST)
def broadcast(tensors: list[Array], root: int, *, ranks: Ranks) -> list[Array]:
    """A sum to which only the root adds anything: the TPU compiler has no broadcast."""
    if collectives.are_imagined(ranks):
        return tensors
    is_root = collectives.stands_at(root, ranks)

    def spread(array: Array) -> Array:
        # A TPU cannot see the bits of a float64. Adding -0.0 keeps any value, even -0.0.
        if dtypes.is_floating(array.dtype) and array.dtype != FLOAT64:
            return _as_bits(spread, array)
        nothing = array.dtype.type(-0.0)
        return collectives.all_reduce(jnp.where(is_root, array, nothing), "sum", ranks)

    return [_moved(spread, array) for array in tensors]


@_collective(TRANSFER)
def transfer(tensors: list[Array], source: int, *, ranks: Ranks) -> list[Array]:
    """Between two ranks. The source is left with zeros."""
    move = partial(collectives.permute, source=source, target=1 - source, ranks=ranks)
    return [_moved(move, array) for array in tensors]


@_collective(ALL_GATHER)
def all_gather(outputs: list[ArrayType], inputs: list[Array], *, ranks: Ranks) -> list[Array]:
    return [_gathered(array, ranks) for array in inputs]


@_collective(ALL_TO_ALL)
def all_to_all(outputs: list[ArrayType], inputs: list[Array], *, ranks: Ranks) -> list[Array]:
    return [_exchanged(array, ranks) for array in inputs]


@_collective(REDUCE_SCATTER)
def reduce_scatter(
    outputs: list[ArrayType], inputs: list[Array], combiner: str, *, ranks: Ranks
) -> list[Array]:
    return [_reduced(array, combiner, ranks, scatter=True) for array in inputs]
