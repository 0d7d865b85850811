"""Chooses a token from each row of logits, each with settings of its own.

One executable serves every request, so what no row asks for is skipped at run time.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.numerics.groups import take
from deferfuse.ops.dtypes import FLOAT32, INT32
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Shapes, lowering


class Setting(enum.IntEnum):
    """The columns of `settings`. A row of zeros is not sampled."""

    IS_USED = 0
    TEMPERATURE = 1  # 0 takes the likeliest
    TOP_K = 2  # 0 keeps all
    TOP_P = 3
    MIN_P = 4
    REPETITION = 5
    FREQUENCY = 6
    PRESENCE = 7
    WANTS_LOGPROBS = 8
    UNIFORM = 9  # the host's draw from [0, 1)
    SLOT = 10  # its row of the tables, counted from 1. With 0 its logits are not adjusted
    IS_TOO_SHORT = 11  # to stop
    IS_RESTRICTED = 12


class Mark(enum.IntEnum):
    """A token's entry in `marks` is a sum of these, with `MADE` for each time that it was."""

    STOPS = 1
    IN_PROMPT = 2
    MADE = 4


class Rules(enum.IntEnum):
    """Whose sampler to follow. docs/serving.md says how they differ."""

    VLLM = 0
    SGLANG = 1


def _descriptions(logits: torch.Tensor, top: int) -> tuple[torch.Tensor, ...]:
    listed = logits.new_empty(len(logits), top + 1, dtype=torch.int32)
    return listed, listed.new_empty(listed.shape, dtype=torch.float32), listed[:, 0].clone()


# Each row's token with the `top` likeliest, their log-probabilities, and its token's rank.
SCORE = define(
    "score(Tensor logits, Tensor tokens, int top) -> (Tensor, Tensor, Tensor)",
    lambda logits, tokens, top: _descriptions(logits, top),
)
# The tokens, and their `SCORE`. `allowed` has a bit for each token. The rows of a sequence are
# neighbours, and each has the `drafts` before it, with -1 after them. A token is counted in `marks`
# if those drafts were all chosen.
SAMPLE = define(
    "sample(Tensor logits, Tensor settings, Tensor drafts, Tensor allowed, Tensor(a!) marks, "
    "Tensor biases, int top, int rules) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda logits, *others: (
        logits.new_empty(len(logits), dtype=torch.int32),
        *_descriptions(logits, others[5]),
    ),
)


def _when(is_wanted: Array, change: Callable[[Any], Any], value: Any) -> Any:
    return lax.cond(is_wanted.any(), change, lambda same: same, value)


def _adjusted(
    logits: Array, own: Array, drafts: Array, marks: Array, biases: Array, rules: int
) -> Array:
    slots, tokens = own[Setting.SLOT, :, 0].astype(INT32) - 1, lax.iota(INT32, logits.shape[1])
    marks, biases = take(marks, slots), take(biases, slots)
    counts = sum((each[:, None] == tokens for each in drafts.T), marks // Mark.MADE.value)
    charges = own[Setting.FREQUENCY] * counts.astype(FLOAT32) + own[Setting.PRESENCE] * (counts > 0)
    is_banned = (marks & Mark.STOPS.value > 0) & (own[Setting.IS_TOO_SHORT] > 0)

    def penalized(scores: Array, is_repeat: Array) -> Array:
        penalty = jnp.where(is_repeat, own[Setting.REPETITION], 1)
        return jnp.where(scores > 0, scores / penalty, scores * penalty)

    if rules == Rules.SGLANG:
        scores = penalized(logits - charges, counts > 0) + biases
    else:
        is_repeat = (counts > 0) | (marks & Mark.IN_PROMPT.value > 0)
        scores = penalized(logits + biases, is_repeat) - charges
        # A grammar that has ended must be let stop.
        has_others = ((scores > -jnp.inf) & ~is_banned).any(1, keepdims=True)
        is_banned &= has_others | (own[Setting.IS_RESTRICTED] == 0)
    return jnp.where(own[Setting.SLOT] > 0, jnp.where(is_banned, -jnp.inf, scores), logits)


def _restricted(logits: Array, allowed: Array, is_restricted: Array) -> Array:
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=INT32)) & 1
    is_out = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 0
    return jnp.where(is_restricted & is_out, -jnp.inf, logits)


def _threshold(weights: Array, amounts: Any, needed: Array) -> Array:
    """The highest weight such that the `amounts` of those that reach it add up to `needed`.

    Floats that are not negative are ordered as their bits are, so it is found without sorting.
    """
    keys = lax.bitcast_convert_type(weights, INT32)

    def try_bit(count: Array, found: Array) -> Array:
        higher = found | (jnp.int32(2**29) >> jnp.int32(count))
        reached = jnp.where(keys >= higher, amounts, 0).sum(1, keepdims=True)
        return jnp.where(reached >= needed, higher, found)

    # No weight is above 1, so the two highest bits are zeros.
    start = jnp.zeros(needed.shape, INT32)
    # A branch that holds a loop cannot be in a GPU's graph, and the host would wait to choose it.
    found = lax.fori_loop(0, 30, try_bit, start, unroll=not client.backend().has_cheap_loops)
    threshold: Array = lax.bitcast_convert_type(found, FLOAT32)
    return threshold


def _drawn(logits: Array, settings: Array, likeliest: Array, joint: bool) -> Array:
    temperature, top_k, top_p, min_p = settings[Setting.TEMPERATURE : Setting.MIN_P + 1]
    is_random, uniform = temperature > 0, settings[Setting.UNIFORM]
    gaps = logits - logits.max(1, keepdims=True)
    whole = jnp.exp(gaps / jnp.where(is_random, temperature, 1))
    whole = client.backend().computed_once(jnp.where(gaps == 0, 1, whole))

    def keep_the_top(weights: Array) -> Array:
        lowest = _threshold(weights, jnp.float32(1), top_k)
        return jnp.where((weights >= lowest) | (top_k == 0), weights, 0)

    def keep_the_nucleus(weights: Array) -> Array:
        source = whole if joint else weights
        lowest = _threshold(source, source, top_p * source.sum(1, keepdims=True))
        return jnp.where((weights >= jnp.minimum(lowest, 1)) | (top_p >= 1), weights, 0)

    weights = jnp.where(whole >= min_p, whole, 0)
    weights = _when(is_random & (top_k > 0), keep_the_top, weights)
    weights = _when(is_random & (top_p < 1), keep_the_nucleus, weights)
    running = jnp.cumsum(weights, 1)
    # A parallel sum may rise at a token that has no weight.
    is_past = (running > uniform * running[:, -1:]) & (weights > 0)
    is_drawn = is_random[:, 0] & is_past.any(1)
    return jnp.where(is_drawn, lax.argmax(is_past, 1, INT32), likeliest)


@lowering(SCORE, shapes=Shapes.META)
def score(logits: Array, tokens: Array, top: int) -> tuple[Array, Array, Array]:
    gaps = logits.astype(FLOAT32) - logits.max(1, keepdims=True)
    logprobs = gaps - jnp.log(jnp.exp(gaps).sum(1, keepdims=True))
    logprobs = client.backend().computed_once(logprobs)
    own = jnp.take_along_axis(logprobs, tokens[:, None], 1)
    values, indices = lax.top_k(logprobs, top)
    ranks = jnp.sum(logprobs >= own, 1, INT32)
    return jnp.hstack([tokens[:, None], indices]), jnp.hstack([own, values]), ranks


def _counted(marks: Array, tokens: Array, slots: Array, drafts: Array) -> Array:
    firsts = lax.iota(INT32, len(tokens)) - jnp.sum(drafts >= 0, 1, INT32)
    chosen = take(tokens, firsts[:, None] + lax.iota(INT32, drafts.shape[1]))
    is_kept = (slots > 0) & ((drafts == chosen) | (drafts < 0)).all(1)
    rows = jnp.where(is_kept, slots.astype(INT32) - 1, len(marks))
    return marks.at[rows, tokens].add(Mark.MADE.value, mode="drop")


@lowering(SAMPLE, shapes=Shapes.META)
def sample(
    logits: Array,
    settings: Array,
    drafts: Array,
    allowed: Array,
    marks: Array,
    biases: Array,
    top: int,
    rules: int,
) -> list[Array]:
    # One by one, only the rows in use are taken, and for each only what it asks for.
    height = 1 if client.backend().has_cheap_loops else len(logits)

    def run(number: Any, results: list[Array]) -> list[Array]:
        def part(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, number * height, height)

        raw, own = part(logits).astype(FLOAT32), part(settings).T[:, :, None]
        is_restricted, is_random = own[Setting.IS_RESTRICTED] > 0, own[Setting.TEMPERATURE] > 0
        scores = _when(is_restricted, lambda it: _restricted(it, part(allowed), is_restricted), raw)
        tables = part(drafts), marks, biases
        scores = _when(own[Setting.SLOT] > 0, lambda it: _adjusted(it, own, *tables, rules), scores)
        tokens, is_sglang = lax.argmax(scores, 1, INT32), rules == Rules.SGLANG
        tokens = _when(is_random, lambda each: _drawn(scores, own, each, is_sglang), tokens)
        if is_sglang:
            raw = scores / jnp.where(is_random, own[Setting.TEMPERATURE], 1)
        wants_logprobs, blanks = own[Setting.WANTS_LOGPROBS] > 0, tuple(map(part, results[1:]))
        found = tokens, *_when(wants_logprobs, lambda _: score(raw, tokens, top), blanks)
        pairs = zip(results, found, strict=True)
        return [lax.dynamic_update_slice_in_dim(*pair, number * height, 0) for pair in pairs]

    counts, listed = jnp.zeros(len(logits), INT32), jnp.zeros((len(logits), top + 1), INT32)
    results = [counts, listed, listed.astype(FLOAT32), counts]
    if height == len(logits):
        results = run(0, results)
    else:
        rows = jnp.arange(1, len(logits) + 1, dtype=INT32)
        used = jnp.where(settings[:, Setting.IS_USED] > 0, rows, 0).max()
        results = lax.fori_loop(jnp.int32(0), used, run, results)
    return [*results, _counted(marks, results[0], settings[:, Setting.SLOT], drafts)]
