"""Rules for the primitives that hold other primitives: calls, branches and loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.numerics.sizes import fitted, is_symbolic
from deferfuse.shapes.padded.arrays import Padded
from deferfuse.shapes.padded.primitives import Call, evaluate, rule


def _stored(call: Call, values: Sequence[Padded]) -> list[Array]:
    """In the one layout that every branch, and every round of a loop, can agree on."""
    return [call.extents.compacted(each).array for each in values]


def _run(call: Call, body: Any, fixed: Sequence[Padded], stored: Sequence[Array]) -> list[Array]:
    shapes = [each.shape for each in body.in_avals[len(fixed) :]]
    return _stored(
        call, evaluate(call.extents, body, [*fixed, *map(Padded.compact, stored, shapes)])
    )


def _results(call: Call, stored: Sequence[Array]) -> list[Padded]:
    return list(map(Padded.compact, stored, [each.aval.shape for each in call.equation.outvars]))


@rule("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _inline(call: Call, *operands: Padded) -> list[Padded]:
    parameters = call.equation.params
    return evaluate(call.extents, parameters.get("jaxpr") or parameters["call_jaxpr"], operands)


@rule("at_bounds")
def _at_bounds(call: Call, *operands: Padded) -> list[Padded]:
    extents = call.extents
    arrays = [extents.filled(extents.compacted(x), range(len(x.axes)), 0) for x in operands]
    pairs = zip(call["function"](*arrays), call["results"], strict=True)
    made = [fitted(x, [*map(extents.padded, kind.shape)]).astype(kind.dtype) for x, kind in pairs]
    return _results(call, made)


@rule("cond")
def _branch(call: Call, index: Padded, *operands: Padded) -> list[Padded]:
    platforms = call.equation.params.get("branches_platforms")
    if platforms is None:
        runs = [partial(_run, call, branch, operands, ()) for branch in call["branches"]]
        return _results(call, lax.switch(index.array, runs))
    branches = zip(call["branches"], platforms, strict=True)
    name = client.backend().name
    chosen = next(branch for branch, names in branches if names is None or name in names)
    return evaluate(call.extents, chosen, operands)


@rule("while")
def _while(call: Call, *operands: Padded) -> list[Padded]:
    first, second = call["cond_nconsts"], call["cond_nconsts"] + call["body_nconsts"]
    carry = lax.while_loop(
        lambda carry: _run(call, call["cond_jaxpr"], operands[:first], carry)[0],
        partial(_run, call, call["body_jaxpr"], operands[first:second]),
        _stored(call, operands[second:]),
    )
    return _results(call, carry)


@rule("scan")
def _scan(call: Call, *operands: Padded) -> list[Padded]:
    fixed, carried, length = call["num_consts"], call["num_carry"], call["length"]

    def step(carry: list[Array], given: tuple[Any, list[Array]]) -> tuple[list[Array], list[Array]]:
        is_true, slices = given
        results = _run(call, call["jaxpr"], operands[:fixed], [*carry, *slices])
        if is_true is None:
            return results[:carried], results[carried:]
        pairs = zip(results, carry, strict=False)
        return [jnp.where(is_true, new, old) for new, old in pairs], results[carried:]

    arrays = _stored(call, operands[fixed:])
    rounds = call.extents.is_true((length,)) if is_symbolic(length) else None
    carry, stacked = lax.scan(
        step,
        arrays[:carried],
        (rounds, arrays[carried:]),
        call.extents.padded(length),
        call["reverse"],
    )
    return _results(call, [*carry, *stacked])
