"""Skips an update in place, on the device, if a check that it depends on has failed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from deferfuse.backends.pjrt import client
from deferfuse.ops import joining
from deferfuse.ops.joining import Part

_REARRANGING = (lax.reshape_p, lax.squeeze_p)
_SCATTERS = (
    lax.scatter_p,
    lax.scatter_add_p,
    lax.scatter_mul_p,
    lax.scatter_min_p,
    lax.scatter_max_p,
)


class Skip(NamedTuple):
    read: int  # the old value, among the node's operands
    failed: Array


class Verdicts:
    """Whether any of a set of checked nodes has failed. Sets share what they begin with."""

    def __init__(self) -> None:
        self._own: list[Sequence[Array]] = []
        self._joined: dict[int, Any] = {0: np.False_}
        self._given: dict[int, Array] = {}

    def add(self, failures: Sequence[Array]) -> None:
        self._own.append(failures)

    def any_of(self, causes: int) -> Array:
        if causes not in self._given:
            self._given[causes] = client.backend().computed_once(self._join(causes))
        return self._given[causes]

    def _join(self, causes: int) -> Array:
        missing = []
        while causes not in self._joined:
            missing.append(causes)
            causes ^= 1 << causes.bit_length() - 1
        verdict: Array = self._joined[causes]
        for causes in reversed(missing):
            own = self._own[causes.bit_length() - 1]
            verdict = self._joined[causes] = reduce(jnp.logical_or, own, verdict)
        return verdict


def _only_rearranges(equation: Any, is_own: bool) -> bool:
    """A transpose is undone again only on the way to the operand's own storage."""
    if equation.primitive.name == "jit" and len(equation.invars) == len(equation.outvars) == 1:
        return all(_only_rearranges(each, is_own) for each in equation.params["jaxpr"].eqns)
    return equation.primitive in _REARRANGING + (lax.transpose_p,) * is_own


def _partial_writes(makers: Mapping[Any, Any], new: Any, old: Any, is_own: bool) -> list[Any]:
    """The equations that make `new` by overwriting parts of `old`, if it is made so."""
    writes = []
    while new is not old:
        equation = None if isinstance(new, Literal) else makers.get(new)
        if equation is None:
            return []
        if equation.primitive in (lax.dynamic_update_slice_p, *_SCATTERS):
            writes.append(equation)
        elif not _only_rearranges(equation, is_own):
            return []
        new = equation.invars[0]
    return writes


def _write_unless(failed: Array, equation: Any, base: Array, *rest: Array) -> Array:
    if equation.primitive is lax.dynamic_update_slice_p:
        update, *starts = rest
        old = lax.dynamic_slice(base, starts, update.shape, allow_negative_indices=False)
        update = client.backend().computed_once(lax.select(failed, old, update))
        return lax.dynamic_update_slice(base, update, starts, allow_negative_indices=False)
    indices, updates = rest
    nowhere = jnp.where(failed, jnp.full_like(indices, -1), indices)
    dropping = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "unique_indices": False}
    written: Array = equation.primitive.bind(base, nowhere, updates, **equation.params | dropping)
    return written


def skipped_in_part(
    call: Callable[..., Any], reads: list[Any], words: list[Any], skips: dict[int, Skip], own: int
) -> dict[int, Any]:
    """Those of the call's results that write only parts of a storage, with the writes guarded.

    Choosing between the whole values would copy a decoder's cache for every token. The first `own`
    results are of storages that the op was given.
    """
    closed, (shapes, _) = jax.make_jaxpr(call, return_shape=True)(reads, words)
    jaxpr = closed.jaxpr
    structure: Any = jax.tree.structure
    makers = {variable: each for each in jaxpr.eqns for variable in each.outvars}
    olds = jax.tree.unflatten(structure((reads, words)), jaxpr.invars)[0]
    guarded: dict[int, Array] = {}
    found = []
    for at, (read, failed) in skips.items():
        if structure(shapes[at]) == structure(reads[read]):
            [old] = jax.tree.leaves(olds[read])
            writes = _partial_writes(makers, jaxpr.outvars[at], old, at < own)
            guarded.update((id(each), failed) for each in writes)
            found += [at] * bool(writes)
    if not found:
        return {}
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    values.update(zip(jaxpr.invars, jax.tree.leaves((reads, words)), strict=True))
    for equation in jaxpr.eqns:
        primitive = equation.primitive
        operands = [
            each.val if isinstance(each, Literal) else values[each] for each in equation.invars
        ]
        if id(equation) in guarded:
            made = _write_unless(guarded[id(equation)], equation, *operands)
        else:
            made = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        values.update(
            zip(equation.outvars, made if primitive.multiple_results else [made], strict=True)
        )
    # The other results too, or a write that one of them reads would be made twice, on a copy.
    leaves = (each.val if isinstance(each, Literal) else values[each] for each in jaxpr.outvars)
    results = jax.tree.unflatten(structure(shapes), list(leaves)[: structure(shapes).num_leaves])
    return {at: each for at, each in enumerate(results) if at in found or at not in skips}


def skipped_in_vectors(
    reads: Sequence[Any], results: Sequence[Any], skips: Mapping[int, Skip]
) -> dict[int, Part]:
    """Those results that are parts of a vector, with one choice for each vector."""
    members = defaultdict(list)
    for at, result in enumerate(results):
        if isinstance(result, Part):
            members[id(result.vector)].append(at)
    chosen = {}
    for group in members.values():
        if skips.keys().isdisjoint(group):
            continue
        group.sort(key=lambda at: results[at].start)
        parts, never = [results[at] for at in group], jnp.zeros((), bool)
        failed = [skips[at].failed if at in skips else never for at in group]
        sizes = [int(np.prod(each.shape)) for each in parts]
        if any(each is not failed[0] for each in failed):
            failed = [joining.repeated(jnp.stack(failed), sizes)]
        old = joining.join([reads[skips[at].read] if at in skips else results[at] for at in group])
        vector = client.backend().computed_once(lax.select(failed[0], old, joining.join(parts)))
        starts = np.cumsum([0, *sizes]).tolist()
        for at, start, part in zip(group, starts, parts, strict=False):
            chosen[at] = Part(vector, start, part.shape)
    return chosen
