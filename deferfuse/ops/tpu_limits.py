"""Declines the calls that the TPU's compiler refuses, aborts on or crawls through."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from deferfuse.graph.plan import Plan, Rule
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import Arguments, Lowering
from deferfuse.xla.client import planning_platform

DOUBLES = (torch.float64, torch.complex128)
# The starts of these lowerings' names. Much else in complex128 aborts the compiler, or crawls.
_WORK_IN_COMPLEX128 = (
    *(f"deferfuse.ops.{family}." for family in ("copies", "rearrangements")),
    *(f"deferfuse.ops.arithmetic.{name}" for name in ("add", "subtract", "multiply", "negate")),
)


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
    return torch.complex128 in dtypes and not rule.name.startswith(_WORK_IN_COMPLEX128)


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
