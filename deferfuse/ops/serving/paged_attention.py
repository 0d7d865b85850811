"""Causal attention of a step's new tokens over a paged cache, into which it first writes them.

The tokens of all sequences lie end to end: those of sequence `s` begin at `starts[s]`, and bring
its length to `lengths[s]`. `table[s]` lists its pages. Sequences that are only padding come last,
and have no tokens. The cache is (page, place, 2 x head, feature), each head's key before its value.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.backends.paged_attention import PRIMITIVE
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import kernels
from deferfuse.backends.tpu import paged_attention as tpu
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.dtypes import INT32, cast, computation_dtype
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Shapes, lowering

PAGED_ATTENTION = define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) cache, Tensor table, "
    "Tensor lengths, Tensor starts, float scale, int? window, float? soft_cap) -> Tensor",
    lambda query, *others: query.new_empty(query.shape),
)

_KEYS, _QUERIES = 128, 32  # in a tile
_TILES = 32  # of one pass. Each goes on for as long as the longest, but a pass has its own cost


def _take(array: Array, *index: Array) -> Array:
    return array.at[index].get(mode="clip")


def _owner(ends: Array, items: Array) -> Array:
    """Of each item, given where each sequence's items end."""
    return jnp.minimum(jnp.sum(ends <= items[:, None], 1, INT32), len(ends) - 1)


def _written(cache: Array, key: Array, value: Array, *layout: Array) -> Array:
    (table, lengths, starts), tokens = layout, jnp.arange(len(key), dtype=INT32)
    owner = _owner(starts[1:], tokens)
    position = _take(lengths - starts[1:], owner) + tokens
    page = _take(table, owner, position // cache.shape[1])
    page = jnp.where(tokens < starts[-1], page, len(cache))
    pairs = cast(jnp.stack([key, value], 2), cache.dtype).reshape(len(key), *cache.shape[2:])
    return cache.at[page, position % cache.shape[1]].set(pairs, mode="drop")


@dataclass(frozen=True)
class _Loops:
    """Each loop runs as many times as the tokens in use need."""

    query: Array
    cache: Array
    table: Array
    lengths: Array
    starts: Array
    scale: float
    window: int | None
    soft_cap: float | None
    precision: str

    def _attend(self, queries: Array, positions: Array, owner: Array) -> Array:
        """For tiles of queries: (tile, row, head, feature). A row of no query has position -1."""
        pages = max(_KEYS // self.cache.shape[1], 1)
        width, heads = pages * self.cache.shape[1], self.cache.shape[2] // 2
        grouped = queries.reshape(*queries.shape[:2], heads, -1, queries.shape[3])
        wide, rows = computation_dtype(queries.dtype), positions[:, None, :, None, None]
        product = partial(jnp.einsum, precision=self.precision, preferred_element_type=wide)
        earliest = jnp.maximum(positions[:, 0] + 1 - (self.window or 2**30), 0)
        first, latest = earliest // width, positions.max(1)

        def add_keys(count: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, weighted = state
            start = (first + count)[:, None]
            own = _take(self.table, owner[:, None], start * pages + jnp.arange(pages, dtype=INT32))
            pairs = _take(self.cache, own).reshape(len(owner), width, heads, 2, -1)
            columns = start * width + jnp.arange(width, dtype=INT32)
            scores = product("tqhgd,tkhd->thqgk", grouped, pairs[:, :, :, 0]) * self.scale
            if self.soft_cap is not None:
                scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
            distance = rows - columns[:, None, None, None]
            is_seen = (distance >= 0) & (distance < (self.window or 2**30))
            scores = jnp.where(is_seen, scores, -jnp.inf)
            highest = jnp.maximum(peak, scores.max(4, keepdims=True))
            shift = jnp.where(highest == -jnp.inf, 0, highest)
            powers, decay = jnp.exp(scores - shift), jnp.exp(peak - shift)
            # The rest of a page may hold another request's NaN.
            is_own = (columns >= earliest[:, None]) & (columns <= latest[:, None])
            values = jnp.where(is_own[:, :, None, None], pairs[:, :, :, 1], 0)
            added = product("thqgk,tkhd->thqgd", cast(powers, values.dtype), values)
            return highest, total * decay + powers.sum(4, keepdims=True), weighted * decay + added

        weighted = jnp.zeros(jnp.swapaxes(grouped, 1, 2).shape, wide)
        state = weighted[..., :1] - jnp.inf, weighted[..., :1], weighted
        rounds = (latest // width - first + 1).max()
        _, total, weighted = lax.fori_loop(jnp.int32(0), rounds, add_keys, state)
        return cast(jnp.swapaxes(weighted / total, 1, 2), queries.dtype).reshape(queries.shape)

    def fill(self, output: Array, is_chosen: Array, height: int) -> Array:
        """Write the rows of the chosen sequences, which are taken in tiles of `height` queries."""
        counts = jnp.diff(self.starts)
        tiles = jnp.where(is_chosen, -(-counts // height), 0)
        ends = jnp.cumsum(tiles, dtype=INT32)
        together = min(_TILES, -(-len(output) // height))

        def run(number: Array, output: Array) -> Array:
            tile = number * together + jnp.arange(together, dtype=INT32)
            owner = _owner(ends, tile)
            first = (tile - _take(ends - tiles, owner)) * height
            within = first[:, None] + jnp.arange(height, dtype=INT32)
            is_query = (tile < ends[-1])[:, None] & (within < _take(counts, owner)[:, None])
            rows = _take(self.starts, owner)[:, None] + within
            positions = _take(self.lengths - counts, owner)[:, None] + within
            found = self._attend(_take(self.query, rows), jnp.where(is_query, positions, -1), owner)
            return output.at[jnp.where(is_query, rows, len(output))].set(found, mode="drop")

        result: Array = lax.fori_loop(jnp.int32(0), -(-ends[-1] // together), run, output)
        return result


def _by_loops(*arrays: Array, **settings: Any) -> Array:
    loops = _Loops(*arrays, **settings)  # type: ignore[arg-type]
    counts = jnp.diff(loops.starts)
    output = loops.fill(jnp.zeros_like(loops.query), counts == 1, 1)
    return loops.fill(output, counts > 1, min(_QUERIES, len(output)))


@lowering(PAGED_ATTENTION, shapes=Shapes.META)
def paged_attention(
    query: Array,
    key: Array,
    value: Array,
    cache: Array,
    table: Array,
    lengths: Array,
    starts: Array,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    *,
    precision: str,
) -> tuple[Array, Array]:
    """A token sees itself and `window - 1` before it. Tokens that are padding give zeros."""
    cache = _written(cache, key, value, table, lengths, starts)
    arrays = query, cache, table, lengths, starts
    settings: Any = {"scale": scale, "window": window, "soft_cap": soft_cap}
    if client.backend().has_mosaic and tpu.suits(query, cache, table):
        result = ArrayType(query.shape, query.dtype)
        return kernels.call(partial(tpu.attend, **settings), arrays, [result])[0], cache
    return PRIMITIVE.bind(*arrays, plain=_by_loops, precision=precision, **settings), cache
