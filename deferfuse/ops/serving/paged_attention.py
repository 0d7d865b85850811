"""Paged attention, which first writes a step's new keys and values into its cache."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor

from deferfuse.numerics.attention.pages import Paged
from deferfuse.numerics.attention.softmax import Running, advance
from deferfuse.numerics.groups import owner_of, strip_count, take
from deferfuse.numerics.kernels import replaceable
from deferfuse.ops.dtypes import INT32, cast, computation_dtype
from deferfuse.ops.own_ops import define, require_floats
from deferfuse.ops.registry import Shapes, lowering


def _empty_result(query: Tensor, *others: Any) -> Tensor:
    require_floats("paged_attention", query)
    return query.new_empty(query.shape)


PAGED_ATTENTION = define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) cache, Tensor table, "
    "Tensor lengths, Tensor starts, float scale, int? window, float? soft_cap) -> Tensor",
    _empty_result,
)

_KEYS, _QUERIES = 128, 32  # in a tile
_STRIPS = 32  # of one pass. Each goes on for as long as the longest, but a pass has its own cost


@replaceable
def store_in_pages(cache: Array, pages: Array, places: Array, pairs: Array) -> Array:
    return cache.at[pages, places].set(pairs, mode="drop")


def _written(cache: Array, key: Array, value: Array, *layout: Array) -> Array:
    (table, lengths, starts), tokens = layout, jnp.arange(len(key), dtype=INT32)
    owner = owner_of(starts[1:], tokens)
    position = take(lengths - starts[1:], owner) + tokens
    page = take(table, owner, position // cache.shape[1])
    page = jnp.where(tokens < starts[-1], page, len(cache))
    pairs = cast(jnp.stack([key, value], 2), cache.dtype).reshape(len(key), *cache.shape[2:])
    return store_in_pages(cache, page, position % cache.shape[1], pairs)


@replaceable
def attend_in_strips(call: Paged, queries: Array, positions: Array, owner: Array) -> Array:
    """For strips of queries: (strip, row, head, feature). A row of no query has position -1."""
    pages = max(_KEYS // call.cache.shape[1], 1)
    width, heads = pages * call.cache.shape[1], call.key_heads
    grouped = queries.reshape(*queries.shape[:2], heads, -1, queries.shape[3])
    wide, rows = computation_dtype(queries.dtype), positions[:, None, :, None, None]
    product = partial(jnp.einsum, precision=call.precision, preferred_element_type=wide)
    earliest = jnp.maximum(positions[:, 0] + 1 - call.reach, 0)
    first, latest = earliest // width, positions.max(1)

    def add_keys(count: Array, running: Running) -> Running:
        start = (first + count)[:, None]
        own = take(call.table, owner[:, None], start * pages + jnp.arange(pages, dtype=INT32))
        pairs = cast(take(call.cache, own), queries.dtype).reshape(len(owner), width, heads, 2, -1)
        columns = start * width + jnp.arange(width, dtype=INT32)
        products = product("tqhgd,tkhd->thqgk", grouped, pairs[:, :, :, 0])
        # The rest of a page may hold another request's NaN.
        is_own = (columns >= earliest[:, None]) & (columns <= latest[:, None])
        values = jnp.where(is_own[:, :, None, None], pairs[:, :, :, 1], 0)
        return advance(
            running,
            call.scores(products, rows - columns[:, None, None, None]),
            lambda powers: product("thqgk,tkhd->thqgd", cast(powers, values.dtype), values),
        )

    empty = Running.empty(jnp.swapaxes(grouped, 1, 2).shape, wide)
    running = lax.fori_loop(jnp.int32(0), (latest // width - first + 1).max(), add_keys, empty)
    return cast(jnp.swapaxes(running.output, 1, 2), queries.dtype).reshape(queries.shape)


def _fill(call: Paged, output: Array, is_chosen: Array, height: int) -> Array:
    """Write the rows of the chosen sequences, which are taken in strips of `height` queries."""
    counts, together = jnp.diff(call.starts) * is_chosen, min(_STRIPS, -(-len(output) // height))

    def run(number: Array, output: Array) -> Array:
        strips = call.strips(counts, height, number * together + jnp.arange(together, dtype=INT32))
        within = jnp.arange(height, dtype=INT32)
        is_query, rows = within < strips.size[:, None], strips.row[:, None] + within
        positions = jnp.where(is_query, strips.position[:, None] + within, -1)
        found = attend_in_strips(call, take(call.query, rows), positions, strips.owner)
        return output.at[jnp.where(is_query, rows, len(output))].set(found, mode="drop")

    passes = -(-strip_count(counts, height)[-1] // together)
    result: Array = lax.fori_loop(jnp.int32(0), passes, run, output)
    return result


@replaceable
def attend_to_pages(call: Paged) -> Array:
    """Each loop runs as many times as the tokens in use need."""
    counts = jnp.diff(call.starts)
    output = _fill(call, jnp.zeros_like(call.query), counts == 1, 1)
    return _fill(call, output, counts > 1, min(_QUERIES, len(output)))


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
    call = Paged(query, cache, table, lengths, starts, scale, window, soft_cap, precision)
    return attend_to_pages(call), cache
