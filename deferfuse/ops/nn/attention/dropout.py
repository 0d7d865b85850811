"""Attention with dropout, which the CPU takes apart, and the device takes whole.

record/csrc/kernels.h sends it to the op that PyTorch keeps for outside devices. That op hands two
integers on to its backward op, and here they hold the draw's seed.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from deferfuse.backends.pjrt import client
from deferfuse.compat.torch_internals import Key, call_kernel
from deferfuse.graph.arrays import ArrayType, Sizes
from deferfuse.numerics.attention.calls import Saved, finite
from deferfuse.numerics.attention.masking import RANDOM_BITS, Dropout
from deferfuse.ops import schemas
from deferfuse.ops.dtypes import FLOAT32, INT32, INT64
from deferfuse.ops.nn.attention import forms
from deferfuse.ops.nn.attention.scaled import USUAL_SCALES, describe, scale_for
from deferfuse.ops.own_ops import define
from deferfuse.ops.random import random_bits
from deferfuse.ops.random.random_bits import DOUBLE_WORD, WORD
from deferfuse.ops.registry import Shapes, aten, lowering

_FORWARD = aten._scaled_dot_product_fused_attention_overrideable.default
_BACKWARD = aten._scaled_dot_product_fused_attention_overrideable_backward.default
# What each weight was multiplied by.
_FACTORS = define(
    "attention_dropout(Tensor scores, float dropout_p, Tensor low, Tensor high) -> Tensor",
    lambda scores, *_: scores.new_empty(scores.shape),
)


def _packed(seed: Array) -> list[Array]:
    wide = seed.astype(DOUBLE_WORD)
    return [(wide[at] | wide[at + 1] << 32).astype(INT64) for at in (0, 2)]


def _unpacked(*halves: Array) -> Array:
    return jnp.stack([(each >> shift).astype(WORD) for each in halves for shift in (0, 32)])


def _dropout(seed: Array, probability: Array, shape: Sizes) -> Dropout:
    """`shape` is that of the scores."""
    batch, heads, rows, columns = shape
    of_rows, of_columns = (
        random_bits.words(random_bits.stream(seed, number), (batch, heads, *sides))[0].astype(INT32)
        for number, sides in enumerate([(rows, 1), (1, columns)])
    )
    probability = probability.astype(FLOAT32).reshape((1,) * 4)
    return Dropout(
        client.backend().computed_once(of_rows),
        client.backend().computed_once(of_columns),
        (probability * 2**RANDOM_BITS).astype(INT32),
        jnp.where(probability == 1, 0, 1 / (1 - probability)),
    )


def from_halves(low: Array, high: Array, probability: Array, shape: Sizes) -> Dropout:
    """From a seed that has been kept in two integers."""
    return _dropout(_unpacked(low, high), probability, shape)


def _like(tensor: Tensor) -> Any:
    """On the meta device `empty_like` is Python, and would import SymPy."""
    return call_kernel(aten.empty_like.default, Key.CompositeExplicitAutograd, tensor)


def _forward_results(query: Tensor, *_: Any) -> list[Any]:
    """The backward op ignores the four in the middle, which are for nested tensors."""
    seed = [query.new_empty((), dtype=torch.int64) for _ in range(2)]
    return [
        _like(query),
        query.new_empty(query.shape[:3], dtype=torch.float32),
        *[None] * 4,
        *seed,
        None,
    ]


def _gradient_layouts(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    """The CPU multiplies by the keys' transpose, and its gradient keeps that layout."""
    of_key = key.new_empty(key.mT.shape).mT if key.size(1) == query.size(1) else _like(key)
    return [_like(query), of_key, _like(value), None]


_OPTIONS: Any = {
    "runtime": {"dropout_p"},
    "static_if": USUAL_SCALES,
    "shapes": Shapes.META,
    "pads": True,
}


@lowering(_FORWARD, empty_results=_forward_results, **_OPTIONS)
def attention_with_dropout(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    probability: Array,
    causal: bool,
    wants_weights: bool,
    *,
    scale: float | None,
    precision: str,
    seed: Array,
) -> list[Any]:
    dropout = _dropout(seed, probability, (*query.shape[:3], key.shape[2]))
    found = forms.forward(describe((query, key, value), causal, mask, dropout, scale, precision))
    return [found.output, finite(found.log_total), *[None] * 4, *_packed(seed)]


@lowering(
    _BACKWARD,
    shape_only={"max_q", "max_k"},
    empty_results=_gradient_layouts,
    **_OPTIONS,
)
def attention_with_dropout_backward(
    gradient: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    wanted: list[bool],
    output: Array,
    log_total: Array,
    *others: Any,
    scale: float | None,
    precision: str,
) -> list[Array]:
    probability, causal, *seed = others[-4:]
    dropout = from_halves(seed[0], seed[1], probability, (*query.shape[:3], key.shape[2]))
    call = describe((query, key, value), causal, mask, dropout, scale, precision)
    return forms.backward(call, Saved(output, log_total, gradient))


@lowering(_FACTORS, shape_only={"scores"}, **_OPTIONS)
def factors(scores: ArrayType, probability: Array, low: Array, high: Array) -> Array:
    return from_halves(low, high, probability, scores.shape).factors()


def _with_own_output(*arguments: Any, **keywords: Any) -> Any:
    """As on the CPU, the output is contiguous and may be changed in place."""
    output, *others = call_kernel(_FORWARD, Key.Autograd, *arguments, **keywords)
    return output.clone(memory_format=torch.contiguous_format), *others


def _differentiable_backward(*arguments: Any, scale: float | None = None) -> Any:
    """With `create_graph` it is taken apart, since on the CPU it can be differentiated again."""
    gradient, *inputs, mask = arguments[:5]
    if not torch.is_grad_enabled():
        return call_kernel(_BACKWARD, Key.Autograd, *arguments, scale=scale)
    probability, causal, *seed = arguments[-4:]
    query, key, value, gradient = (each.float() for each in (*inputs, gradient))
    group, scale = query.shape[1] // key.shape[1], scale_for(query.shape[3], scale)
    key, value = (each.repeat_interleave(group, 1) for each in (key, value))
    scores = query @ key.mT * scale + (0 if mask is None else mask)
    if causal:
        is_later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    weights, kept = aten._safe_softmax(scores, -1), _FACTORS(scores.detach(), probability, *seed)
    weighted = gradient @ value.mT * kept * weights
    slopes = (weighted - weights * weighted.sum(-1, keepdim=True)) * scale
    by_key = slopes.mT @ query, (weights * kept).mT @ gradient
    found = slopes @ key, *(each.unflatten(1, (-1, group)).sum(2) for each in by_key)
    return *(each.to(inputs[0].dtype) for each in found), None


def _backward_results(gradient: Tensor, *arguments: Any, **_: Any) -> Any:
    return *map(torch.empty_like, arguments[:3]), None


_library = torch.library.Library("aten", "IMPL")
_library.impl(_FORWARD, _with_own_output, "AutogradPrivateUse1")
_library.impl(_BACKWARD, _differentiable_backward, "AutogradPrivateUse1")
if not schemas.has_kernel(_BACKWARD, "Meta"):  # torch.compile needs one, and torch 2.11 has none
    _library.impl(_BACKWARD, _backward_results, "Meta")
