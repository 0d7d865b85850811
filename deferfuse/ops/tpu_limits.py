"""Declines the calls that the TPU's compiler refuses, aborts on or crawls through."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from deferfuse.graph.plan import Plan, Rule
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import Arguments, Lowering
from deferfuse.xla.client import planning_platform

DOUBLES = (torch.float64, torch.complex128)


@dataclass(frozen=True)
class TpuLimit:
    """An `accepts` that, on a TPU, declines calls with a tensor of these dtypes, or else all."""

    refused: tuple[torch.dtype, ...] | None = None
    otherwise: Callable[[Arguments], bool] | None = None

    def refuses(self, dtypes: Iterable[torch.dtype]) -> bool:
        return self.refused is None or any(dtype in self.refused for dtype in dtypes)

    def __call__(self, arguments: Arguments) -> bool:
        dtypes = (each.dtype for each in arguments.values() if isinstance(each, torch.Tensor))
        if planning_platform() == "tpu" and self.refuses(dtypes):
            return False
        return self.otherwise is None or self.otherwise(arguments)


off_tpu = TpuLimit()


def off_tpu_for(*refused: torch.dtype) -> TpuLimit:
    return TpuLimit(refused)


def _refuses_complex128(rule: Rule, dtypes: Iterable[torch.dtype]) -> bool:
    """Some ops abort the compiler, and it refuses any result whose layout it would change.

    Plain copies stay, since a fallback needs them to write into a view.
    """
    kinds = set(dtypes)
    is_plain_copy = len(kinds) == 1 and rule.name.startswith("deferfuse.ops.copies.")
    return torch.complex128 in kinds and not is_plain_copy


def declines(lowering: Lowering, tensors: Iterable[torch.Tensor]) -> bool:
    """The limit that holds for every lowering, whatever it `accepts`."""
    dtypes = (each.dtype for each in tensors)
    return planning_platform() == "tpu" and _refuses_complex128(lowering, dtypes)


def falls_back_on_a_tpu(plan: Plan) -> bool:
    """Whether a TPU would have declined a plan that was made for another platform."""
    for step in plan.steps:
        dtypes = [TO_TORCH[view.dtype] for view in step.sources()]
        limit = getattr(step.rule, "accepts", None)
        if isinstance(limit, TpuLimit) and limit.refuses(dtypes):
            return True
        if _refuses_complex128(step.rule, dtypes):
            return True
    return False
