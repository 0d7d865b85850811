"""Paged attention for the GPU, in Pallas. A program takes one key head for a strip of tokens.

cuDNN's kernel wants keys and values in two caches, and a page for each entry of the table.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.backends.cuda import triton
from deferfuse.backends.cuda.triton import Ref
from deferfuse.numerics.attention.pages import Paged, Strips
from deferfuse.numerics.attention.softmax import Running, advance


def suits(call: Paged, float8: tuple[Any, ...] = ()) -> bool:
    return (
        call.query.dtype in triton.DTYPES
        and call.cache.dtype in (call.query.dtype, *float8)
        and call.cache.ndim == 4
        and call.query.shape[2] <= triton.WIDEST_HEAD
    )


def suits_with_float8(call: Paged) -> bool:
    return suits(call, (jnp.float8_e4m3fn, jnp.float8_e5m2))


def attend(call: Paged) -> Array:
    (tokens, heads, features), (_, page, pairs, _) = call.query.shape, call.cache.shape
    group, width = heads // (pairs // 2), triton.rows_for(features, call.query.dtype)
    # A tile has a row for each of a strip's tokens and each head of the group.
    rows = max(width, triton.side_for(group))
    height = rows // group
    most = min(tokens, len(call.lengths) + tokens // height)
    strips = call.strips(jnp.diff(call.starts), height, jnp.arange(most, dtype=jnp.int32))
    settings = replace(call, query=None, cache=None, table=None, lengths=None, starts=None)  # type: ignore[arg-type]
    product = partial(triton.product, call.precision)

    def divided(counts: Array, divisor: int) -> tuple[Array, Array]:
        return lax.div(counts, jnp.int32(divisor)), lax.rem(counts, jnp.int32(divisor))

    def paged_attention(
        number: Array, head: Array, strips: Strips, query: Ref, cache: Ref, table: Ref, made: Ref
    ) -> None:
        strip = Strips(*(each[number] for each in strips))
        token, member = divided(triton.counting(0, rows)[:, None], group)
        feature = triton.counting(0, triton.side_for(features))[None]
        own = strip.row + token, head * group + member, feature
        is_query = (token < strip.size) & (own[0] >= 0) & (own[0] < tokens) & (feature < features)
        queries = triton.load(query.at[own], mask=is_query, other=0)
        earliest, end = jnp.maximum(strip.position + 1 - call.reach, 0), strip.position + strip.size

        def add_keys(count: Array, running: Running) -> Running:
            columns = triton.counting(earliest + count * width, width)
            entry, place = divided(columns, page)
            # Whatever the table and the lengths hold, no read may leave its array.
            pages = table[strip.owner, jnp.clip(entry, 0, table.shape[1] - 1)]
            pages = jnp.clip(pages, 0, cache.shape[0] - 1)
            # The rest of a page may hold another request's NaN.
            is_own = (columns[:, None] < end) & (feature < features)
            keys, values = (
                triton.load(
                    cache.at[pages[:, None], place[:, None], 2 * head + which, feature],
                    mask=is_own,
                    other=jnp.zeros((), cache.dtype),
                ).astype(queries.dtype)
                for which in (0, 1)
            )
            distance = strip.position + token - columns[None]
            scores = settings.scores(product(queries, keys, -1, -1), distance)
            return advance(running, scores, lambda powers: product(powers, values, -1, -2))

        rounds = divided(end - earliest + width - 1, width)[0] * jnp.sign(strip.size)
        running = triton.repeat(0, rounds, add_keys, Running.empty(queries.shape, jnp.float32))
        triton.store(made[0].at[own], running.output.astype(queries.dtype), mask=is_query)

    operands = strips, call.query, call.cache, call.table
    [output] = triton.call(paged_attention, (most, pairs // 2), operands, [call.query])
    return call.without_padding(output)
