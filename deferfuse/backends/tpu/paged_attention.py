"""Paged attention by JAX's own Pallas kernel, or for other heads than it takes, by one here."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged

from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import pallas
from deferfuse.graph.arrays import ArrayType
from deferfuse.numerics.attention.pages import Paged
from deferfuse.numerics.attention.softmax import Running, advance
from deferfuse.numerics.groups import take

_LANES, _SUBLANES = 128, 8
_MOST_TABLE_BYTES = 2**19  # it lies in scalar memory
_QUERIES, _VMEM_BYTES, _VMEM_BYTES_A_KEY = 32, 2**26, 2**16
_MOST_BLOCK_BYTES = 2**20


def suits(call: Paged) -> bool:
    layout = client.TPU.cached_token(call.key_heads, call.query.shape[2], call.cache.dtype)
    return (
        call.query.dtype == call.cache.dtype
        and len(layout) == call.cache.ndim - 2 == 2
        and call.table.size * 4 <= _MOST_TABLE_BYTES
    )


def attend(call: Paged) -> Array:
    (_, page, *_), tokens, pages = call.cache.shape, len(call.query), call.table.shape[1]
    settings = {"sm_scale": call.scale, "sliding_window": call.window, "soft_cap": call.soft_cap}

    def kernel(*arrays: Array) -> list[Array]:
        memory = min(_VMEM_BYTES, pltpu.get_tpu_info().vmem_capacity_bytes * 3 // 4)
        output = ragged.ragged_paged_attention(
            *arrays,
            **settings,
            num_kv_pages_per_block=min(max(memory // _VMEM_BYTES_A_KEY // page, 1), pages),
            num_queries_per_block=min(_QUERIES, tokens),
            vmem_limit_bytes=memory,
        )
        return [output]

    count = jnp.maximum(jnp.sum(jnp.diff(call.starts) > 0, keepdims=True, dtype=jnp.int32), 1)
    arrays = call.query, call.cache, call.lengths, call.table, call.starts, count
    result = ArrayType(call.query.shape, call.query.dtype)
    return call.without_padding(pallas.call(kernel, arrays, [result])[0])


def suits_strips(call: Paged, *strips: Array) -> bool:
    """A page must be whole tiles, and so must a head's key and value together."""
    return (
        call.cache.ndim == 3
        and call.query.dtype in (jnp.float32, jnp.bfloat16)
        and call.cache.shape[1] * call.cache.dtype.itemsize % (4 * _SUBLANES) == 0
        and 2 * call.query.shape[2] % _LANES == 0
    )


def _strip_kernel(call: Paged, page: int, *references: Any) -> None:
    """For some key heads of one strip. A page is fetched while the one before is worked on."""
    table, earliest, latest, queries, positions, cache, output, blocks, copies = references
    strip, (heads, _, width), lanes = pl.program_id(0), queries.shape, blocks.shape[2]
    own = pl.ds(pl.multiple_of(pl.program_id(1) * lanes, _LANES), lanes)
    first = lax.div(earliest[strip], jnp.int32(page))
    end = lax.div(latest[strip] + page, jnp.int32(page))

    def fetch(entry: Array) -> Any:
        source, place = cache.at[table[strip, entry], :, own], entry & 1
        return pltpu.make_async_copy(source, blocks.at[place], copies.at[place])

    def product(left: Array, right: Array, axis: int) -> Array:
        precision = call.precision if right.dtype == jnp.float32 else None
        axes = ((1,), (axis,)), ((), ())
        return lax.dot_general(left.astype(right.dtype), right, axes, precision, jnp.float32)

    def add_page(entry: Array, states: list[Running]) -> list[Running]:
        pl.when(entry + 1 < end)(lambda: fetch(entry + 1).start())
        fetch(entry).wait()
        distance = positions[...] - entry * page - lax.broadcasted_iota(jnp.int32, (1, page), 1)
        columns = entry * page + lax.broadcasted_iota(jnp.int32, (page, width), 0)
        # The rest of a page may hold another request's NaN.
        is_own = (columns >= earliest[strip]) & (columns <= latest[strip])

        def part(start: int) -> Array:
            stored = blocks[entry & 1, :, start : start + width].astype(jnp.float32)
            return jnp.where(is_own, stored, 0).astype(queries.dtype)

        def advanced(head: int, running: Running) -> Running:
            keys, values = part(head * lanes // heads), part((head + 1) * lanes // heads - width)
            scores = call.scores(product(queries[head], keys, 1), distance)
            return advance(running, scores, partial(product, right=values, axis=0))

        return [advanced(*each) for each in enumerate(states)]

    pl.when(first < end)(lambda: fetch(first).start())
    empty = [Running.empty(queries.shape[1:], jnp.float32)] * heads
    for head, running in enumerate(lax.fori_loop(first, end, add_page, empty)):
        output[head] = running.output.astype(output.dtype)


def attend_in_strips(call: Paged, queries: Array, positions: Array, owner: Array) -> Array:
    (count, height, _, features), page, heads = queries.shape, call.cache.shape[1], call.key_heads
    # A key that is not whole tiles is taken with its value: zeros in the query leave out the
    # value, and the output's first half is dropped.
    width = features if features % _LANES == 0 else 2 * features
    grouped = queries.reshape(count, height, heads, -1, features).swapaxes(1, 2)
    rows = height * grouped.shape[3]
    spare, flat = -rows % (2 * _SUBLANES), lax.collapse(grouped, 2, 4)
    flat = jnp.pad(flat, [(0, 0), (0, 0), (0, spare), (0, width - features)])
    by_row = jnp.pad(jnp.repeat(positions, rows // height, 1), [(0, 0), (0, spare)])[:, :, None]
    most = _MOST_BLOCK_BYTES // (4 * width * max(page, rows))
    together = max(each for each in range(1, min(heads, max(most, 1)) + 1) if heads % each == 0)
    settings = replace(call, query=None, cache=None, table=None, lengths=None, starts=None)  # type: ignore[arg-type]
    result, block = ArrayType(flat.shape, flat.dtype), (None, together, *flat.shape[2:])
    pages = pltpu.VMEM((2, page, 2 * together * features), call.cache.dtype)

    def kernel(*arrays: Array) -> list[Array]:
        of_heads = pl.BlockSpec(block, lambda strip, group, *_: (strip, group, 0, 0))
        of_rows = pl.BlockSpec((None, rows + spare, 1), lambda strip, *_: (strip, 0, 0))
        specs = [of_heads, of_rows, pl.BlockSpec(memory_space=pl.ANY)], of_heads
        scratch = [pages, pltpu.SemaphoreType.DMA((2,))]
        grid = pltpu.PrefetchScalarGridSpec(3, (count, heads // together), *specs, scratch)
        run = partial(_strip_kernel, settings, page)
        return [pl.pallas_call(run, result, grid_spec=grid, name="paged_attention")(*arrays)]

    # Whatever the table and the lengths hold, no copy may leave its array.
    table = jnp.clip(take(call.table, owner), 0, len(call.cache) - 1)
    latest = jnp.minimum(positions.max(1), table.shape[1] * page - 1)
    earliest = jnp.maximum(positions[:, 0] + 1 - call.reach, 0)
    [output] = pallas.call(kernel, (table, earliest, latest, flat, by_row, call.cache), [result])
    return (
        output[:, :, :rows, -features:].reshape(grouped.shape).swapaxes(1, 2).reshape(queries.shape)
    )
