"""A compiled graph's assertions, as deferred checks that fail the graph's results."""

import torch
from jax import Array

from deferfuse.ops import ranges
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Arguments, Require, Shapes, lowering

ASSERTION = define(
    "assertion(Tensor condition, str message) -> Tensor",
    lambda condition, message: torch.empty_like(condition),
)
PROVIDED = define(
    "provided(Tensor self, Tensor[] assertions) -> Tensor",
    lambda tensor, assertions: torch.empty_like(tensor),
)


def _holds(call: Arguments) -> ranges.Verdict:
    verdict: ranges.Verdict = call["condition"].satisfies(lambda each: each != 0)
    if verdict is False:
        raise RuntimeError(call["message"])
    return verdict


@lowering(ASSERTION, shapes=Shapes.META, pads=True, checks=_holds)
def assertion(condition: Array, message: str, *, require: Require) -> Array:
    require(condition != 0, RuntimeError, f"failed: {message.rstrip('.')}")
    return condition


@lowering(PROVIDED, shapes=Shapes.META, fuses=True, range=ranges.copies("self"))
def provided(value: Array, assertions: list[Array]) -> Array:
    """It reads the assertions only so that their failure spreads to the value."""
    return value
