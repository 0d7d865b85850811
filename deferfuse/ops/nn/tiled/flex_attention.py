"""FlexAttention: attention whose scores pass through the user's `score_mod` and `mask_mod`.

Each of those is a function of scalars and of the tensors that it has captured. frontends/device/
flex_attention.py turns PyTorch's two operators into the ops here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import kernels
from deferfuse.backends.tpu.staging import LARGEST_INTEGER
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops import functions, ranges
from deferfuse.ops.dtypes import FLOAT32, INT32, INT64, cast, widen
from deferfuse.ops.nn import attention
from deferfuse.ops.nn.tiled.blockwise import TILE, Blockwise, Place, average_of
from deferfuse.ops.nn.tiled.tiles import FULL, PARTIAL, SKIPPED, Tiles, covering
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Arguments, Require, Shapes, lowering
from deferfuse.ops.sizes import fitted

_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor[] lists, int[] block, float scale, "
    "str score_mod, Tensor[] for_score, str mask_mod, Tensor[] for_mask"
)

Arrays = list[Array]


def _forward_results(query: torch.Tensor, key: Any, value: torch.Tensor, *_: Any) -> Any:
    total = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return query.new_empty(*query.shape[:3], value.shape[3]), total, torch.empty_like(total)


def _backward_results(*arguments: Any) -> list[torch.Tensor]:
    captured = (arguments[7][at] for at in arguments[-1])
    return [each.new_empty(each.shape) for each in (*arguments[:3], *captured)]


FORWARD = define(
    f"flex_attention({_SHARED}, bool wants_peak) -> (Tensor, Tensor, Tensor)", _forward_results
)
# `joint` gives the gradient of a score, and then those of the captured tensors at `wanted`.
BACKWARD = define(
    f"flex_attention_backward({_SHARED}, Tensor output, Tensor log_total, Tensor gradient, "
    "Tensor? of_log_total, str joint, int[] wanted) -> Tensor[]",
    _backward_results,
)


def _states(lists: Arrays, block: Sequence[int], lengths: Sequence[int]) -> Array:
    """`lists` are a BlockMask's: each row's count of partial blocks and their columns, and then
    the same for the full ones."""
    shape = tuple(map(covering, lengths, block))
    states = jnp.zeros((1, 1, *shape), INT32)
    for state, counts, columns in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        is_listed = jnp.arange(columns.shape[3]) < counts[..., None]
        columns = jnp.where(is_listed, columns, shape[1])
        listed = jnp.zeros((*columns.shape[:3], shape[1]), INT32)
        listed = jnp.put_along_axis(listed, columns, state, 3, inplace=False, mode="drop")
        states = jnp.maximum(states, fitted(listed, (*listed.shape[:2], shape[0])))
    return states


def _over_tiles(function: Callable[..., Any], place: Place, *scores: Array) -> Any:
    """`function` takes a batch entry, a head, two positions and one element of each of `scores`."""
    own = (0,) * len(scores)
    for axes in ((None, None, None, 0), (None, None, 0, None), (0, 0, 0, 0)):
        function = jax.vmap(function, (*axes, *own))
    return function(*(cast(each, INT64) for each in place[:4]), *scores)


@dataclass(frozen=True)
class _Mods:
    """The user's functions of one score, with what they have captured."""

    score_mod: functions.Function
    for_score: Arrays
    mask_mod: functions.Function
    for_mask: Arrays
    joint: functions.Function | None = None
    wanted: Sequence[int] = ()

    def score(self, *scalars: Array) -> tuple[Array, Arrays]:
        *indices, score = scalars
        [modified], failures = self.score_mod(score, *indices, *self.for_score)
        return modified, failures

    def mask(self, *indices: Array) -> tuple[Array, Arrays]:
        [allowed], failures = self.mask_mod(*indices, *self.for_mask)
        return allowed, failures

    def gradients(self, *scalars: Array) -> tuple[Array, Arrays]:
        assert self.joint is not None
        *indices, score, slope = scalars
        (of_score, *others), _ = self.joint(score, *indices, slope, *self.for_score)
        return of_score, others

    def meanings(self) -> list[tuple[type[Exception], str]]:
        """Of the checks of `score`, and then of `mask`."""
        index = jax.ShapeDtypeStruct((), INT64)
        jax.eval_shape(self.score, *[index] * 4, self.score_mod.plan.storages[0])
        jax.eval_shape(self.mask, *[index] * 4)
        mods = ("score_mod", self.score_mod), ("mask_mod", self.mask_mod)
        return [
            (error, f"has a {name} that {message}")
            for name, mod in mods
            for error, message in mod.meanings
        ]

    def forward(self, scores: Array, place: Place) -> tuple[Array, Array, Arrays]:
        allowed, of_mask = _over_tiles(self.mask, place)
        counts = (place.states == FULL) | (allowed & (place.states != SKIPPED))
        scores, of_score = _over_tiles(self.score, place, scores)
        failures = [each & counts for each in of_score]
        failures += [each & (place.states == PARTIAL) for each in of_mask]
        return scores, counts, list(map(jnp.any, failures))

    def zeros(self) -> Arrays:
        return [widen(jnp.zeros_like(self.for_score[at])) for at in self.wanted]

    def backward(self, scores: Array, slopes: Array, place: Place) -> tuple[Array, Arrays]:
        of_scores = _over_tiles(lambda *each: self.gradients(*each)[0], place, scores, slopes)
        if not self.wanted:
            return of_scores, []

        # One score's gradient for a captured tensor is as large as that tensor. It is linear in
        # the slope, and its transpose only gathers. So that is mapped, and transposed again.
        def transposed(weights: Arrays, *scalars: Array) -> Array:
            _, pull_back = jax.vjp(lambda slope: self.gradients(*scalars, slope)[1], scalars[-1])
            return pull_back(weights)[0]

        def mapped(weights: Arrays) -> Array:
            gathered: Array = _over_tiles(partial(transposed, weights), place, scores)
            return gathered

        return of_scores, jax.vjp(mapped, self.zeros())[1](slopes)[0]


def _kernel_for(
    mods: _Mods, states: Array, block: Sequence[int], scale: float, precision: str, *arrays: Array
) -> Any:
    """The TPU's kernel, if it applies to this query, key and value."""
    query, key, value = arrays
    is_plain = key.shape == value.shape and len(key) == len(query)
    if mods.wanted or not is_plain or not attention.suits_kernel(query, key):
        return None
    from deferfuse.backends.tpu import flex_attention as flex

    tiles = Tiles.of(states, block, (query.shape[2], key.shape[2]), flex.TILE, flex.LANES)
    scalars = [mods.score, mods.mask, *([mods.gradients] if mods.joint else [])]
    name = lax.Precision(precision).name.lower()
    return flex.FlexCall.of(scalars, tiles, scale, name, query.shape, key.shape)


def _blockwise(
    mods: _Mods, states: Array, block: Sequence[int], scale: float, precision: str, *arrays: Array
) -> Blockwise:
    tiles = Tiles.of(states, block, [each.shape[2] for each in arrays[:2]], TILE)
    return Blockwise(tiles, mods, scale, precision, *arrays)


def _functions_pass(call: Arguments) -> ranges.Verdict:
    """They may index what they have captured, and a TPU's kernel refuses large integers."""
    sizes = *call["query"].shape[:3], call["key"].shape[2]
    places = [ranges.between(0, max(size - 1, 0)) for size in sizes]
    for name, leading in (("score", [ranges.any_of(FLOAT32), *places]), ("mask", places)):
        operands = [*leading, *(each.range for each in call[f"for_{name}"])]
        found = call["integers_in"](functions.named(call[f"{name}_mod"]).plan, operands)
        if found is None:
            return None
        if max(-found.low, found.high) >= LARGEST_INTEGER and client.planning_backend().has_mosaic:
            return None
    return True


@lowering(FORWARD, shapes=Shapes.META, checks=_functions_pass)
def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    lists: Arrays,
    block: list[int],
    scale: float,
    score_mod: str,
    for_score: Arrays,
    mask_mod: str,
    for_mask: Arrays,
    wants_peak: bool,
    *,
    precision: str,
    require: Require,
) -> Arrays:
    mods = _Mods(functions.named(score_mod), for_score, functions.named(mask_mod), for_mask)
    states, meanings = _states(lists, block, (query.shape[2], key.shape[2])), mods.meanings()
    call = mods, states, block, scale, precision, query, key, value
    if wants_peak or (flex := _kernel_for(*call)) is None:
        *results, failures = _blockwise(*call).forward(len(meanings))
    else:
        total = ArrayType(query.shape[:3], FLOAT32)
        types = ArrayType(query.shape, query.dtype), total
        results = kernels.call(flex.kernel.forward_from, [*flex.operands, key, value, query], types)
        results, failures = [*results, jnp.zeros_like(results[1])], flex.failures
        require(flex.fits, OverflowError, "uses an integer beyond 2**24 in its TPU kernel")
    for failed, meaning in zip(failures, meanings, strict=True):
        require(~failed, *meaning)
    return results


@lowering(BACKWARD, shapes=Shapes.META)
def flex_attention_backward(
    query: Array,
    key: Array,
    value: Array,
    lists: Arrays,
    block: list[int],
    scale: float,
    score_mod: str,
    for_score: Arrays,
    mask_mod: str,
    for_mask: Arrays,
    output: Array,
    log_total: Array,
    gradient: Array,
    of_log_total: Array | None,
    joint: str,
    wanted: list[int],
    *,
    precision: str,
) -> Arrays:
    named = functions.named
    mods = _Mods(named(score_mod), for_score, named(mask_mod), for_mask, named(joint), wanted)
    states = _states(lists, block, (query.shape[2], key.shape[2]))
    average = average_of(gradient, output) - (0 if of_log_total is None else of_log_total)
    call = mods, states, block, scale, precision, query, key, value
    if (flex := _kernel_for(*call)) is None:
        return _blockwise(*call).backward(gradient, log_total, average, mods.zeros())
    arrays = key, value, query, gradient, jnp.where(log_total == -jnp.inf, 0, log_total), average
    types = [ArrayType(each.shape, each.dtype) for each in (query, key, value)]
    return kernels.call(flex.kernel.backward_from, [*flex.operands, *arrays], types)
