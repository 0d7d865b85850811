"""The LDL factorization of a real symmetric matrix, packed and pivoted as LAPACK's `sytrf` does.

D has blocks of one or two rows. The last row of each was exchanged with the row that its pivot
names, counting from 1, and the pivots of a two-row block are negative.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from deferfuse.ops.indexing.rearrangements import tril
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering, rewrite

# Bunch and Kaufman's threshold, which bounds the growth of elements best.
_THRESHOLD = (1 + math.sqrt(17)) / 8


def _is_real(arguments: Arguments) -> bool:
    matrix = arguments.get("self", arguments.get("LD"))
    # A failed check raises the CPU's own error, for which the fallback serves.
    return bool(matrix.is_floating_point()) and not arguments.get("check_errors")


def _exchange(count: int, first: Array, second: Array) -> Array:
    rows = lax.iota(np.int32, count)
    return jnp.where(rows == first, second, jnp.where(rows == second, first, rows))


def _block(packed: Array, first: Array, last: Array) -> tuple[Array, Array, Array]:
    """A block's rows as a two-column mask, the columns below it, and its inverse.

    A block of one row is padded with a column of zeros.
    """
    rows = lax.iota(np.int32, packed.shape[0])
    is_pair = last > first
    mask = jnp.stack([rows == first, (rows == last) & is_pair], -1)
    columns = jnp.stack([packed[:, first], jnp.where(is_pair, packed[:, last], 0)], -1)
    # Scaling by the element off the diagonal keeps the determinant from overflowing.
    scale = packed[last, first]
    top, bottom = packed[first, first] / scale, packed[last, last] / scale
    inverse = jnp.where(
        is_pair,
        jnp.array([[bottom, -1], [-1, top]], packed.dtype) / (top * bottom - 1) / scale,
        jnp.array([[1 / scale, 0], [0, 0]], packed.dtype),
    )
    return mask, jnp.where(rows[:, None] > last, columns, 0), inverse


def _product(left: Array, right: Array) -> Array:
    """A matrix product with a side of two, which is not worth a dot."""
    return (left[:, :, None] * right).sum(1)


def _choose_pivot(packed: Array, first: Array) -> tuple[Array, Array]:
    """The last row of the block that starts at `first`, and the row to exchange it with."""
    rows = lax.iota(np.int32, packed.shape[0])
    below = jnp.where(rows > first, jnp.abs(packed[:, first]), 0)
    rival, in_column = lax.argmax(below, 0, np.int32), below.max()
    in_row = jnp.where((rows >= first) & (rows != rival), jnp.abs(packed[rival]), 0).max()
    moves = jnp.abs(packed[first, first]) < _THRESHOLD * in_column * (in_column / in_row)
    is_pair = moves & (jnp.abs(packed[rival, rival]) < _THRESHOLD * in_row)
    return first + is_pair, jnp.where(moves, rival, first)


def _factor(matrix: Array) -> tuple[Array, Array, Array]:
    count = matrix.shape[0]
    rows = lax.iota(np.int32, count)

    def eliminate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        first, packed, pivots, info = state
        last, partner = _choose_pivot(packed, first)
        order = _exchange(count, last, partner)
        packed = jnp.where(rows >= first, packed[order][:, order], packed)
        mask, below, inverse = _block(packed, first, last)
        singular = ~(jnp.abs(packed[last, first]) > 0)
        multipliers = jnp.where(singular, 0, _product(below, inverse))
        stored = (rows[:, None] > last) & mask.any(-1)
        packed = jnp.where(
            stored, _product(multipliers, mask.T), packed - _product(multipliers, below.T)
        )
        pivots = jnp.where(mask.any(-1), jnp.where(last > first, -partner - 1, partner + 1), pivots)
        return last + 1, packed, pivots, jnp.where(singular & (info == 0), first + 1, info)

    start = jnp.int32(0), tril(matrix, 0) + tril(matrix, -1).T, rows, jnp.int32(0)
    _, packed, pivots, info = lax.while_loop(lambda state: state[0] < count, eliminate, start)
    return tril(packed, 0), pivots, info


@lowering(aten.linalg_ldl_factor_ex, accepts=_is_real)
def ldl_factor(matrix: Array, *, hermitian: bool, check_errors: bool) -> tuple[Array | int, ...]:
    if not matrix.size:
        return 0, 0, 0
    return tuple(jnp.vectorize(_factor, signature="(n,n)->(n,n),(n),()")(matrix))


def _solve(packed: Array, pivots: Array, sides: Array) -> Array:
    count = packed.shape[0]

    def exchanged(values: Array, last: Array) -> Array:
        return values[_exchange(count, last, jnp.abs(pivots[last]) - 1)]

    def descend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, values = state
        last = first + (pivots[first] < 0)
        mask, below, inverse = _block(packed, first, last)
        values = exchanged(values, last)
        own = _product(mask.T, values)
        solved = _product(mask, _product(inverse, own))
        return last + 1, jnp.where(mask.any(-1)[:, None], solved, values - _product(below, own))

    def ascend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        last, values = state
        first = last - (pivots[last] < 0)
        mask, below, _ = _block(packed, first, last)
        return first - 1, exchanged(values - _product(mask, _product(below.T, values)), last)

    _, sides = lax.while_loop(lambda state: state[0] < count, descend, (jnp.int32(0), sides))
    return lax.while_loop(lambda state: state[0] >= 0, ascend, (jnp.int32(count - 1), sides))[1]


# LAPACK would follow made-up pivots out of bounds.
@lowering(aten.linalg_ldl_solve, accepts=_is_real, shapes=Shapes.META)
def ldl_solve(
    packed: Array, pivots: Array, sides: Array, *, hermitian: bool, require: Require
) -> Array:
    count = packed.shape[-1]
    in_range = (pivots != 0) & (jnp.abs(pivots) <= count)
    require(in_range, RuntimeError, f"got pivots whose magnitude is outside [1, {count}]")
    solve = jnp.vectorize(_solve, signature="(n,n),(n),(n,k)->(n,k)")
    solution: Array = solve(packed, pivots.astype(np.int32), sides)
    return solution


@rewrite(aten.linalg_ldl_solve.out)
def ldl_solve_into(*operands: torch.Tensor, hermitian: bool = False, out: torch.Tensor) -> Any:
    """The meta device resizes an empty `out` by rows, and the CPU by columns."""
    if out.numel() or (out.dtype, out.device) != (operands[2].dtype, operands[2].device):
        return NotImplemented
    result = aten.linalg_ldl_solve(*operands, hermitian=hermitian)
    return out.resize_(result.shape).as_strided_(result.shape, result.stride()).copy_(result)
