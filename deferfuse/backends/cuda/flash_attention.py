"""Flash attention for the GPU, in Pallas: for FlexAttention, dropout, and what else cuDNN lacks.

A program takes one strip, and loops over its live tiles.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from deferfuse.backends.cuda import triton
from deferfuse.backends.cuda.staging import TRITON
from deferfuse.backends.cuda.triton import Ref
from deferfuse.graph.arrays import ArrayType
from deferfuse.numerics.attention import staging, strips
from deferfuse.numerics.attention.calls import Attended, Attention, Place, Saved
from deferfuse.numerics.attention.mods import Mods
from deferfuse.numerics.attention.softmax import Tile
from deferfuse.numerics.attention.strips import Fold
from deferfuse.numerics.attention.tiles import Tiles, live_first
from deferfuse.numerics.sizes import fitted

SHORTEST = 128


def _tiles_for(call: Attention) -> Tiles:
    side = triton.rows_for(max(call.query.shape[3], call.value.shape[3]), call.query.dtype)
    return call.tiles(side, side)


def suits(call: Attention, *_: Any) -> bool:
    """With few queries or keys the scores are small, and plain products are as quick."""
    return (
        call.query.dtype in triton.DTYPES
        and max(call.query.shape[3], call.value.shape[3]) <= triton.WIDEST_HEAD
        and (isinstance(call.scoring, Mods) or min(call.lengths) >= SHORTEST)
        and all(each == triton.side_for(each, triton.MOST_ROWS) for each in _tiles_for(call).shape)
        and staging.is_possible(call, TRITON)
    )


def _at(reference: Ref, batch: Any, head: Any, *rest: Any) -> tuple[Any, ...]:
    """An index in which the axes of size 1 are broadcast."""
    pairs = zip((batch, head, *rest), reference.shape, strict=False)
    return tuple(
        at if size > 1 else slice(None) if isinstance(at, pl.Slice) else 0 for at, size in pairs
    )


def _in_memory(features: int, batch: Any, head: Any, token: Any) -> tuple[Any, ...]:
    """Models keep a token's heads together, so transposing to that order cancels their own."""
    return (batch, token, head) if features > 1 else (batch, head, token)


def _transposed(array: Array) -> Array:
    return array.transpose(*_in_memory(array.shape[3], 0, 1, 2), 3)


def _run(call: Attention, tiles: Tiles, fold: Fold) -> list[Array]:
    side, scale, lengths, group = fold.side, call.scale, call.lengths, call.group
    words = tiles.words.mT if side else tiles.words
    heads, members = (call.key.shape[1], group) if side else (call.query.shape[1], 1)
    product = partial(triton.product, call.precision)

    def tile_at(scoring: Any, word: Array, place: Sequence[Any], spans: Sequence[Any]) -> Tile:
        height, width = tiles.shape
        within = triton.counting(0, height)[:, None], triton.counting(0, width)[None]
        rows, columns = (span.start + each for span, each in zip(spans, within, strict=True))
        # Always a selection, or a large score would be contracted into the subtraction of its peak.
        is_inside = (columns < lengths[1]) & tiles.is_inside(rows, columns, lengths)

        def part(reference: Ref) -> Any:
            return reference[_at(reference, *place, *spans)] if reference.ndim == 4 else reference

        where = Place(rows, columns, is_inside, tiles.states(word, *within))
        return Tile(jax.tree.map(part, scoring), where, scale, product)

    def flash_attention(number: Array, head: Array, batch: Array, *references: Any) -> None:
        (words, order, counts), scoring, arrays, results = references
        # Under a causal mask, the longest strips then start first.
        strip = number if side else words.shape[2] - 1 - number
        own = pl.ds(strip * tiles.shape[side], tiles.shape[side])

        def rows_of(side: int, head: Array, span: Any) -> list[Array]:
            head = lax.div(head, jnp.int32(group)) if side else head
            return [
                each[_at(each, *_in_memory(each.shape[3], batch, head, span))]
                for each in arrays[side]
            ]

        def over_tiles(member: Array, state: Any) -> Any:
            place = batch, head * members + member
            entry = _at(words, *place, strip)

            def add_tile(count: Array, state: Any) -> Any:
                other = order[(*entry, count)]
                span = pl.ds(other * tiles.shape[1 - side], tiles.shape[1 - side])
                sides = (own, fixed), (span, rows_of(1 - side, place[1], span))
                spans, ((query, *rest), keys) = zip(*sides[:: -1 if side else 1], strict=True)
                tile = tile_at(scoring, words[(*entry, other)], place, spans)
                return fold.step(state, tile, query, *keys, *rest)

            return triton.repeat(0, counts[entry], add_tile, state)

        fixed = rows_of(side, head * members, own)
        found = fold.finish(triton.repeat(0, members, over_tiles, fold.start()))
        for result, value in zip(results, found, strict=True):
            result[_in_memory(result.shape[3], batch, head, own)] = value.astype(result.dtype)

    tables = words, live_first(words), jnp.sum(words != 0, 3, jnp.int32)
    by_query = [_transposed(tiles.whole(each, 0)) for each in (call.query, *fold.by_query)]
    by_key = [_transposed(tiles.whole(each, 1)) for each in (call.key, call.value)]
    operands = tables, tiles.filled(call.scoring), (by_query, by_key)
    leading = len(call.query), heads, tiles.extent[side]
    types = [
        ArrayType((*_in_memory(each.shape[3], *leading), each.shape[3]), each.dtype)
        for each in fold.like
    ]
    grid, stages = (words.shape[2], heads, leading[0]), 1 if call.query.dtype == jnp.float32 else 2
    found = triton.call(flash_attention, grid, operands, types, stages=stages)
    return [_transposed(each)[:, :, : lengths[side]] for each in found]


def _widened(array: Array) -> Array:
    return fitted(array, (*array.shape[:3], triton.side_for(array.shape[3])))


def _prepared(call: Attention) -> tuple[Attention, list[Array]]:
    staged, failures = staging.for_kernel(call, TRITON)
    query, key, value = map(_widened, (call.query, call.key, call.value))
    return replace(staged, query=query, key=key, value=value), failures


def forward(call: Attention) -> Attended:
    prepared, failures = _prepared(call)
    output, log_total, peak = strips.forward(_run, prepared, _tiles_for(call))
    return Attended(output[..., : call.value.shape[3]], log_total, peak, tuple(failures))


def backward(call: Attention, saved: Saved) -> list[Array]:
    gradient, *columns = saved.by_query()
    by_query = _widened(gradient), *columns
    found = strips.backward(_run, _prepared(call)[0], _tiles_for(call), by_query)
    # Keys that the whole batch shares have a gradient from each entry.
    return [
        (each if len(each) == len(own) else each.sum(0, keepdims=True))[..., : own.shape[3]]
        for each, own in zip(found, (call.query, call.key, call.value), strict=True)
    ]
