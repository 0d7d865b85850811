"""Declines the calls that a platform's compiler refuses, aborts on or crawls through."""

from collections.abc import Iterable
from typing import cast

import torch

from deferfuse.backends.base import Backend
from deferfuse.graph.plan import Plan
from deferfuse.ops.dtypes import FROM_TORCH, TO_TORCH
from deferfuse.ops.registry import OpSpec

DOUBLES = (torch.float64, torch.complex128)
EVERY_DTYPE = tuple(FROM_TORCH)
INTEGERS = tuple(each for each in EVERY_DTYPE if not (each.is_floating_point or each.is_complex))


def declines(backend: Backend, spec: OpSpec, dtypes: Iterable[torch.dtype]) -> bool:
    kinds = set(dtypes)
    # A fallback needs plain copies, to write into a view.
    is_plain_copy = spec.only_copies and len(kinds) == 1
    everywhere = () if is_plain_copy else [TO_TORCH[each] for each in backend.refused_dtypes]
    return not kinds.isdisjoint([*everywhere, *spec.limits.get(backend.name, ())])


def falls_back_on(backend: Backend, plan: Plan) -> bool:
    """Whether `backend` would have declined a plan that was made for another."""
    return any(
        declines(backend, cast(OpSpec, step.rule), (TO_TORCH[v.dtype] for v in step.sources()))
        for step in plan.steps
    )
