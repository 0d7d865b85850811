"""What tells the three ways in apart."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.compat.torch_internals import without_function_overrides
from deferfuse.graph.program import Program
from deferfuse.graph.region import decode_nodes
from deferfuse.liveness.analysis import analyze
from deferfuse.record import native
from deferfuse.record.call import Call
from deferfuse.record.cuts import CutPolicy
from deferfuse.record.knowledge.tracking import track_plan
from deferfuse.record.operators import Operator, Values
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.tape import Tape
from deferfuse.runtime import options
from deferfuse.runtime.plans import known_plans

# The shim's plan for a call, or the call's result alone in a tuple.
Answer = Any

_fast_path = cache(config.fast_path)


def _for_the_shim(made: CallPlan) -> Any:
    plan = made.plan
    parts = made.offsets, made.written, made.fresh, made.slots, made.returns
    answer = native.shim.Plan(
        plan.id, plan.reads, *parts, plan.random, made.repeatable and _fast_path()
    )
    answer.seconds = client.planning_backend().seconds_for([plan])
    track_plan(answer, plan)
    return answer


class Frontend:
    """Owns a tape, and has its say at each turn of `route`."""

    cuts: CutPolicy  # unless its tape is never cut
    device_type: str
    is_private = True  # other threads may not look into its tape

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        tape.frontend = self

    def is_on_this_thread(self) -> bool:
        return True

    def intercept(self, operator: Operator, values: Values) -> Answer | None:
        """Answer a call that is not the Recorder's to plan, or raise for one that is wrong here."""
        raise NotImplementedError

    def resize(self, tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
        """Make an `out=` tensor fit its result."""
        raise NotImplementedError

    def accept(self, call: Call, made: CallPlan) -> Answer:
        made.native = made.native or _for_the_shim(made)
        return made.native

    def lacks(self, error: NotImplementedError) -> Answer:
        """Answer a call whose tensors no tape can hold, such as one with a sparse result."""
        raise error

    def refuse(self, operator: Operator, values: Values, reason: str) -> Answer:
        """Answer a call that has no plan."""
        raise NotImplementedError


# Those whose tapes are cut: one for each thread that uses the device, and each block's.
frontends: list[Frontend] = []


def own_frontends() -> list[Frontend]:
    return [each for each in frontends if each.is_on_this_thread()]


def pending_programs(tensors: Sequence[torch.Tensor]) -> list[Program]:
    """For each tape, the program for its share of `tensors`, or for all its live values."""
    programs = []
    for frontend in list(frontends):
        if frontend.is_private and not frontend.is_on_this_thread():
            continue
        with without_function_overrides():
            share = [tensor for tensor in tensors if tensor.device.type == frontend.device_type]
            words, count, offsets, values = frontend.tape.peek(share)
        if share or not tensors:
            programs.append(analyze(decode_nodes(words, count, known_plans), values, (), offsets))
    return [replace(each, options=options.chosen) for each in programs if each.nodes]
