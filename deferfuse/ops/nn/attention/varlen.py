"""Attention over sequences that lie end to end, for jagged tensors and `varlen_attn`.

The sequences are one long one, in which each query has a span of keys. Tiles outside are skipped.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from deferfuse.numerics.attention.calls import Attention, Saved, finite
from deferfuse.ops import ranges
from deferfuse.ops.dtypes import INT32, cast
from deferfuse.ops.indexing.jagged import owners
from deferfuse.ops.nn.attention import dropout, forms
from deferfuse.ops.nn.attention.scaled import USUAL_SCALES, describe
from deferfuse.ops.own_ops import define, require_floats
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering, rewrite

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor of_queries, Tensor of_keys, Tensor? used, "
    "int before, int after, Tensor? seed, float dropout_p, float? scale"
)


def _results(query: Tensor, key: Tensor, value: Tensor, *offsets: Any) -> tuple[Tensor, Tensor]:
    require_floats("Attention", query)
    is_right = query.dim() == key.dim() == 3 and key.shape == value.shape
    if not is_right or query.size(2) != key.size(2) or query.size(1) % max(key.size(1), 1):
        shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
        raise RuntimeError(f"Expected sizes (tokens, heads, features) that fit, but got {shapes}")
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    if any(each.dtype != torch.int32 or each.dim() != 1 or not len(each) for each in offsets[:2]):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must be 1D, and have dtype int32")
    if len(offsets[0]) != len(offsets[1]):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must have the same size")
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.size(1), len(query), dtype=wide)


_FORWARD = define(f"varlen_attention({_CALL}) -> (Tensor, Tensor)", _results)
_BACKWARD = define(
    f"varlen_attention_backward(Tensor output, Tensor log_total, Tensor gradient, {_CALL}) "
    "-> (Tensor, Tensor, Tensor)",
    lambda *arguments: tuple(each.new_empty(each.shape) for each in arguments[3:6]),
)


def _heads_first(array: Array) -> Array:
    return array.swapaxes(0, 1)[None]


def _call(query: Array, key: Array, value: Array, *rest: Any, precision: str) -> Attention:
    """As in FlashAttention, a sequence's last query lines up with its last key."""
    of_queries, of_keys, used, before, after, seed, probability, scale = rest
    owner, rows = owners(of_queries, query.shape[0]), lax.iota(INT32, query.shape[0])

    def of_owner(array: Array) -> Array:
        return cast(array, INT32).at[owner].get(mode="fill", fill_value=0)

    first = of_owner(of_keys[:-1])
    end = of_owner(of_keys[1:]) if used is None else first + of_owner(used)
    level = rows + end - of_owner(of_queries[1:])
    first = first if before < 0 else jnp.maximum(first, level - before)
    end = end if after < 0 else jnp.minimum(end, level + after + 1)
    sizes = 1, query.shape[1], query.shape[0], key.shape[0]
    dropped = None if seed is None else dropout.from_halves(seed[0], seed[1], probability, sizes)
    arrays = _heads_first(query), _heads_first(key), _heads_first(value)
    call = describe(arrays, False, None, dropped, scale, precision)
    spans = first.reshape(1, 1, -1, 1), end.reshape(1, 1, -1, 1)
    return replace(call, scoring=replace(call.scoring, spans=spans))


def _offsets_fit(call: Arguments) -> ranges.Verdict:
    def fit(offsets: ranges.Operand, tokens: ranges.Operand) -> ranges.Verdict:
        ends = np.array([tokens.shape[0]])
        return offsets.satisfies(lambda each: (np.diff(each, prepend=0, append=ends) >= 0).all())

    return (fit(call["of_queries"], call["query"]) and fit(call["of_keys"], call["key"])) or None


_OPTIONS: Any = {
    "runtime": {"dropout_p"},
    "static_if": USUAL_SCALES,
    "shapes": Shapes.META,
    "pads": True,
}


@lowering(_FORWARD, checks=_offsets_fit, **_OPTIONS)
def attention(*arguments: Any, precision: str, require: Require) -> list[Array]:
    is_right = [
        (jnp.diff(offsets, prepend=INT32.type(0)) >= 0).all() & (offsets[-1] <= tokens.shape[0])
        for tokens, offsets in zip(arguments[:2], arguments[3:5], strict=True)
    ]
    require(is_right[0] & is_right[1], RuntimeError, "got offsets that fall, or pass its tokens")
    if arguments[1].shape[0] == 0:
        return [jnp.zeros(())] * 2
    found = forms.forward(_call(*arguments, precision=precision))
    return [found.output[0].swapaxes(0, 1), finite(found.log_total[0])]


@lowering(_BACKWARD, **_OPTIONS)
def attention_backward(
    output: Array, log_total: Array, gradient: Array, *arguments: Any, precision: str
) -> list[Array]:
    if 0 in (arguments[0].shape[0], arguments[1].shape[0]):
        return [jnp.zeros(())] * 3
    saved = Saved(_heads_first(output), log_total[None], _heads_first(gradient))
    gradients = forms.backward(_call(*arguments, precision=precision), saved)
    return [each[0].swapaxes(0, 1) for each in gradients]


def _window(is_causal: bool, options: dict[str, Any]) -> list[int]:
    before, after = (options.get(f"window_size_{side}") for side in ("left", "right"))
    return [-1 if before is None else before, 0 if is_causal else -1 if after is None else after]


@rewrite(aten._flash_attention_forward.default)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    of_queries: Any,
    of_keys: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """The longest lengths are left out, so that they compile nothing."""
    _, _, probability, is_causal, _ = rest
    used, pages = options.get("seqused_k"), options.get("block_table")
    if of_queries is None or options.get("alibi_slopes") is not None:
        return NotImplemented
    if pages is not None:
        if used is None:
            raise RuntimeError("block_table requires seqused_k")
        length = pages.size(1) * key.size(1)
        key, value = (each[pages.clamp(0, len(each) - 1)].flatten(0, 2) for each in (key, value))
        of_keys = torch.arange(len(pages) + 1, dtype=torch.int32, device=key.device) * length
    nothing = query.new_empty(0)
    seed = torch.randint(2**62, (2,), device=query.device) if probability else None
    spans = (
        of_queries,
        of_queries if of_keys is None else of_keys,
        used,
        *_window(is_causal, options),
    )
    found = _FORWARD(query, key, value, *spans, seed, probability, options.get("scale"))
    return *found, query.new_empty(0) if seed is None else seed, nothing, query.new_empty(0)


@rewrite(aten._flash_attention_backward)
def flash_attention_backward(gradient: Tensor, *arguments: Any, **options: Any) -> Any:
    *inputs, output, log_total, of_queries, of_keys = arguments[:7]
    probability, is_causal, seed = arguments[9:12]
    spans = (
        of_queries,
        of_queries if of_keys is None else of_keys,
        None,
        *_window(is_causal, options),
    )
    rest = seed if probability else None, probability, options.get("scale")
    return _BACKWARD(output, log_total, gradient, *inputs, *spans, *rest)


def _into(out: Tensor, *arguments: Any, **options: Any) -> Any:
    output, log_total, *_ = flash_attention(*arguments, **options)
    out.copy_(output)
    return log_total


if hasattr(aten, "_flash_attention_forward_no_dropout_inplace"):  # torch 2.11 lacks it
    rewrite(aten._flash_attention_forward_no_dropout_inplace)(_into)
