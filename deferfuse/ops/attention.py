"""Scaled dot-product attention. The device takes the CPU's route to it, and so the CPU's ops."""

import math

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops.dtypes import INT32, cast, computation_dtype, widen
from deferfuse.ops.registry import aten, lowering


def _product(left: Array, right: Array, axes: tuple[int, int], precision: str) -> Array:
    """Contract one axis of each, for every batch entry and head."""
    return lax.dot_general(
        cast(left, right.dtype),
        right,
        (((axes[0],), (axes[1],)), ((0, 1), (0, 1))),
        precision=precision,
        preferred_element_type=computation_dtype(right.dtype),
    )


def _by_key_head(array: Array, key: Array) -> Array:
    """Stack the rows of the query heads that share a key head, so that no key is repeated."""
    return array.reshape(*key.shape[:2], -1, array.shape[-1])


def _scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(
    query: Array, key: Array, mask: Array | None, causal: bool, scale: float, precision: str
) -> Array:
    scores = _product(_by_key_head(query, key), key, (3, 3), precision) * scale
    scores = scores.reshape(*query.shape[:3], key.shape[2])
    if causal:
        rows, columns = (lax.broadcasted_iota(INT32, scores.shape[2:], axis) for axis in (0, 1))
        scores = jnp.where(columns <= rows, scores, -jnp.inf)
    if mask is not None:
        scores = scores + cast(mask, scores.dtype)
    return _by_key_head(scores, key)


@lowering(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    precision: str,
) -> tuple[Array, Array]:
    scores = _scores(query, key, attn_mask, causal, _scale(query, scale), precision)
    peak = jnp.max(scores, -1, keepdims=True)
    # A query that may attend to nothing gives zeros.
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    powers = jnp.exp(scores - peak)
    total = jnp.sum(powers, -1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return _product(powers, value, (3, 2), precision) / total, peak + jnp.log(total)


@lowering(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    gradient: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    log_total: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    precision: str,
) -> tuple[Array, Array, Array]:
    scale = _scale(query, scale)
    scores = _scores(query, key, attn_mask, causal, scale, precision)
    gradient, query, output, log_total = (
        _by_key_head(each, key) for each in (gradient, query, output, log_total[..., None])
    )
    weights = jnp.exp(scores - log_total)
    average = jnp.sum(widen(gradient) * widen(output), -1, keepdims=True)
    slopes = weights * (_product(gradient, value, (3, 3), precision) - average)
    return (
        _product(slopes, key, (3, 2), precision) * scale,
        _product(slopes, query, (2, 2), precision) * scale,
        _product(weights, gradient, (2, 2), precision),
    )
