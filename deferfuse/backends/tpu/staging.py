"""Splits a function of one attention score in two, since a Mosaic kernel cannot gather.

What depends on only the query's position, or only the key's, is computed ahead, into vectors. What
is left must be elementwise, and runs on a tile in the kernel, in 32 bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from deferfuse.compat.jax_internals import core

_BATCH, _HEAD, _ROW, _COLUMN = range(4)
_EVERYTHING = frozenset(range(4))
# Sums of integers below this stay within 32 bits. A product need not, and so is refused.
LARGEST_INTEGER = 2**24
_MOST_INTEGER_SUMS = 6
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_LOGIC = {"and", "or", "xor", "not"}
_SUMS = {"add", "sub"}
_FOR_INTEGERS = _COMPARISONS | _LOGIC | _SUMS | {"neg", "abs", "max", "min", "select_n"}
_FOR_FLOATS = (_FOR_INTEGERS - _LOGIC) | {
    *("mul", "div", "exp", "exp2", "log", "log1p", "tanh", "logistic", "sqrt", "rsqrt", "square"),
    *("integer_pow", "floor"),
}
_IDENTITIES = {"copy", "optimization_barrier", "reshape", "squeeze", "broadcast_in_dim"}


class Unstageable(Exception):
    """The kernel could not compute the function."""


def _narrow(dtype: Any) -> np.dtype:
    """Mosaic does few things with masks, so a bool is an integer too."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _check(equation: Any) -> None:
    name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
    dtypes = {each.aval.dtype.name for each in atoms}
    known = _FOR_FLOATS if dtypes & {"float32", "bfloat16"} else _FOR_INTEGERS
    if name not in known | _IDENTITIES | {"convert_element_type"} or not dtypes <= {
        "bool",
        "int32",
        "int64",
        "float32",
        "bfloat16",
    }:
        raise Unstageable(f"{name} of {dtypes}")
    numbers = (each.val for each in equation.invars if isinstance(each, Literal))
    if any(np.asarray(each).dtype.kind == "i" and abs(each) >= LARGEST_INTEGER for each in numbers):
        raise Unstageable("a large integer")
    source, target = atoms[0].aval.dtype, atoms[-1].aval.dtype
    if name == "convert_element_type" and _narrow(source).kind == "f" and target.kind == "i":
        raise Unstageable("an integer of any size")


def _apply(equation: Any, operands: list[Array]) -> list[Array]:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if name == "convert_element_type":
        result = operands[0] != 0 if dtype == np.bool_ else operands[0].astype(_narrow(dtype))
    elif name in _IDENTITIES:
        return operands
    elif name == "select_n":
        result = jnp.where(operands[0] != 0, operands[2], operands[1])
    elif name == "not" and dtype == np.bool_:
        result = 1 - operands[0]
    else:
        result = equation.primitive.bind(*operands, **equation.params)
    if result.dtype == np.bool_:
        return [jnp.where(result, 1, 0)]
    return [result.astype(dtype).astype(np.float32) if dtype == jnp.bfloat16 else result]


@dataclass(frozen=True)
class Inner:
    """The part that runs in the kernel."""

    equations: tuple[Any, ...]
    inputs: tuple[Any, ...]  # the tiles, such as the scores, and then the vectors
    result: Any
    by_row: tuple[bool, ...]  # for each vector, whether it runs along the queries

    def __call__(self, shape: Sequence[int], *tiles: Array) -> Array:
        values = dict(zip(self.inputs, tiles, strict=True))

        def read(atom: Any) -> Array:
            if isinstance(atom, Literal):
                kind: Any = atom.aval
                return jnp.full(shape, np.asarray(atom.val).astype(_narrow(kind.dtype)))
            return jnp.broadcast_to(values[atom], shape)

        for equation in self.equations:
            results = _apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return read(self.result)


@dataclass(frozen=True)
class Staged:
    inner: Inner
    vectors: list[Array]  # (batch or 1, head or 1, 1, position)
    failures: list[Array]
    fits: Array  # whether 32 bits are enough


def stage(function: Callable[..., Any], tile_count: int, sizes: Sequence[int]) -> Staged:
    """`function` takes four indices, which range over `sizes`, and an element of each tile. It
    gives a result, and whether each of its checks failed."""
    types = [np.int64] * 4 + [np.float32] * tile_count
    with jax.disable_jit():
        closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), each) for each in types))
    jaxpr = closed.jaxpr
    tiles, (result, *failures) = jaxpr.invars[4:], jaxpr.outvars
    needs = {each: frozenset({axis}) for axis, each in enumerate(jaxpr.invars[:4])}
    needs |= dict.fromkeys(tiles, _EVERYTHING)

    def needs_of(*atoms: Any) -> frozenset[int]:
        known = (needs.get(each, ()) for each in atoms if not isinstance(each, Literal))
        return frozenset().union(*known)

    def is_inner(*atoms: Any) -> bool:
        return {_ROW, _COLUMN} <= needs_of(*atoms)

    for equation in jaxpr.eqns:
        needs |= dict.fromkeys(equation.outvars, needs_of(*equation.invars))
    inner = [each for each in jaxpr.eqns if is_inner(*each.invars)]
    for equation in inner:
        _check(equation)
    used = [*(atom for each in inner for atom in each.invars), result]
    ahead = list(dict.fromkeys(a for a in used if not isinstance(a, Literal) and not is_inner(a)))
    sums = [e for e in inner if e.primitive.name in _SUMS and e.outvars[0].aval.dtype.kind == "i"]
    if any(map(is_inner, failures)) or len(sums) > _MOST_INTEGER_SUMS:
        raise Unstageable("a check of each score, or so many sums of integers")
    if any(each.aval.size != 1 for each in used):
        raise Unstageable("with more than one number for each score")
    outer = jaxpr.replace(
        invars=jaxpr.invars[:4],
        eqns=[each for each in jaxpr.eqns if not is_inner(*each.invars)],
        outvars=[*ahead, *failures],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )

    def along(axis: int) -> list[Array]:
        mapped = partial(core.eval_jaxpr, outer, closed.consts)
        indices: list[Any] = [np.int64(0)] * 4
        for each in (axis, _HEAD, _BATCH):
            indices[each] = jnp.arange(sizes[each], dtype=np.int64)
            mapped = jax.vmap(mapped, tuple(0 if at == each else None for at in range(4)))
        return list(mapped(*indices))

    found, arrays = {axis: along(axis) for axis in (_ROW, _COLUMN)}, []
    for position, atom in enumerate(outer.outvars):
        array = found[_ROW if _ROW in needs_of(atom) else _COLUMN][position]
        kept = (slice(None if axis in needs_of(atom) else 1) for axis in (_BATCH, _HEAD))
        arrays.append(array.reshape(array.shape[:3])[(*kept, None)])
    vectors, fits = arrays[: len(ahead)], jnp.ones((), bool)
    for each in vectors:
        if jnp.issubdtype(each.dtype, jnp.integer):
            fits &= jnp.all((each > -LARGEST_INTEGER) & (each < LARGEST_INTEGER))
    by_row = tuple(_ROW in needs_of(each) for each in ahead)
    return Staged(
        Inner(tuple(inner), (*tiles, *ahead), result, by_row),
        [each.astype(_narrow(each.dtype)) for each in vectors],
        [jnp.any(each) for each in arrays[len(ahead) :]],
        fits,
    )
