"""JAX's own Pallas kernel for ragged paged attention. ops/serving/ has the layout of its arrays."""

import jax.numpy as jnp
from jax import Array

_LANES = 128
_MOST_TABLE_BYTES = 2**19  # it lies in scalar memory
_KEYS, _QUERIES, _VMEM_BYTES = 1024, 32, 2**26


def _fills_tiles(heads: int, array: Array) -> bool:
    words, rest = divmod(heads * array.dtype.itemsize, 4)
    return not rest and (words in (1, 2, 4) or words % 8 == 0)


def suits(query: Array, cache: Array, table: Array) -> bool:
    return (
        query.dtype == cache.dtype in (jnp.float32, jnp.bfloat16)
        and query.shape[2] % _LANES == 0
        and _fills_tiles(cache.shape[2], cache)
        and table.size * 4 <= _MOST_TABLE_BYTES
    )


def attend(
    query: Array,
    cache: Array,
    table: Array,
    lengths: Array,
    starts: Array,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> list[Array]:
    # Importing Pallas would slow every start.
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    count = jnp.maximum(jnp.sum(jnp.diff(starts) > 0, keepdims=True, dtype=jnp.int32), 1)
    output = ragged_paged_attention(
        *(query, cache, lengths, table, starts, count),
        sm_scale=scale,
        sliding_window=window,
        soft_cap=soft_cap,
        num_kv_pages_per_block=min(max(_KEYS // cache.shape[1], 1), table.shape[1]),
        num_queries_per_block=min(_QUERIES, len(query)),
        vmem_limit_bytes=_VMEM_BYTES,
    )
    # It does not write the rows that are padding.
    return [jnp.where((jnp.arange(len(query)) < starts[-1])[:, None, None], output, 0)]
