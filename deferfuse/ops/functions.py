"""Functions of the user's that an op takes as arguments, such as FlexAttention's `score_mod`.

Each has been traced into a plan. An op's call names it by a digest, which puts it into the key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array

from deferfuse.graph.plan import Plan
from deferfuse.ops.tracing import PlanRun

# A call's plan may be lowered again at any time, so nothing leaves.
_known: dict[str, "Function"] = {}


@dataclass
class Function:
    plan: Plan
    # What each of its checks means. Calling it fills these in.
    meanings: list[tuple[type[Exception], str]] = field(default_factory=list)

    def __call__(self, *arrays: Array) -> tuple[list[Array], list[Array]]:
        """Its results, and whether each of its checks failed."""
        run = _Run(self.plan, arrays)
        for index, step in enumerate(self.plan.steps):
            run.run(step, index)
        self.meanings = run.errors
        return [jnp.asarray(run.storages[each]) for each in self.plan.results], run.failures


class _Run(PlanRun):
    def __init__(self, plan: Plan, arrays: Sequence[Array]) -> None:
        super().__init__(plan, (), [arrays[each] for each in plan.reads], ())
        self.errors: list[tuple[type[Exception], str]] = []

    def require(self, holds: Array, error: type[Exception], message: str) -> None:
        super().require(holds, error, message)
        self.errors.append((error, message))


def register(plan: Plan) -> str:
    digest = f"{plan.id % 2**64:016x}"
    _known.setdefault(digest, Function(plan))
    return digest


def named(digest: str) -> Function:
    return _known[digest]
