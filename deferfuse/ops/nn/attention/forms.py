"""Chooses how a call of attention is computed, where no kernel of the backend's takes it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from deferfuse.graph.arrays import ArrayType
from deferfuse.numerics.attention.calls import Attended, Attention, Saved
from deferfuse.numerics.attention.masking import Masking
from deferfuse.numerics.kernels import replaceable
from deferfuse.numerics.sizes import is_at_most
from deferfuse.ops.bounded import at_bounds
from deferfuse.ops.dtypes import INT32, computation_dtype
from deferfuse.ops.nn.attention import dense
from deferfuse.ops.nn.attention.loop import Loop

_MOST_PADDED_SCORES = 2**22


def _skips_tiles(call: Attention) -> bool:
    """Or has too many scores in one head for the dense form."""
    is_whole = isinstance(call.scoring, Masking) and not (
        call.scoring.lengths or call.scoring.spans
    )
    return not is_whole or call.group * math.prod(call.lengths) > dense.MOST_SCORES


@replaceable
def attend(call: Attention) -> Attended:
    return Loop(call).forward() if _skips_tiles(call) else dense.forward(call)


@replaceable
def attend_backward(call: Attention, saved: Saved) -> list[Array]:
    """The gradients of the query, the key and the value, and then the scoring's."""
    return Loop(call).backward(saved) if _skips_tiles(call) else dense.backward(call, saved)


def _is_small(call: Attention) -> bool:
    (rows, columns), features = call.lengths, call.query.shape[3]
    # A few queries, as in decoding, have no more scores than the keys have features.
    scores = call.query.size // features * columns
    return is_at_most(rows, features) or is_at_most(scores, _MOST_PADDED_SCORES)


def _padded(
    function: Callable[..., Any], like: list[ArrayType], call: Attention, *rest: Any
) -> Any:
    rows, columns = (jnp.full((1, 1, 1, 1), each, INT32) for each in call.lengths)
    call = replace(call, scoring=replace(call.scoring, lengths=(rows, columns)))
    return at_bounds(function, [call, *rest], like)


def forward(call: Attention) -> Attended:
    """For sizes that may be symbols."""
    if dense.is_fixed(call):
        return attend(call)
    if _is_small(call):
        return dense.forward(call)
    shape, dtype = call.query.shape, call.query.dtype
    like = [ArrayType(shape, dtype), ArrayType(shape[:3], computation_dtype(dtype))]
    return Attended(*_padded(lambda padded: attend(padded)[:2], like, call))


def backward(call: Attention, saved: Saved) -> list[Array]:
    if dense.is_fixed(call):
        return attend_backward(call, saved)
    if _is_small(call):
        return dense.backward(call, saved)
    like = [ArrayType(each.shape, each.dtype) for each in (call.query, call.key, call.value)]
    return list(_padded(attend_backward, like, call, saved))
