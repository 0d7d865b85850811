"""Finds plans that between them use every lowering in every form, without running them."""

import contextlib
import warnings
from dataclasses import dataclass
from itertools import count
from unittest import mock

import torch

from deferfuse.graph.arrays import View
from deferfuse.graph.plan import Constant, Number, Plan
from deferfuse.graph.region import FIRST_INPUT, decode_nodes
from deferfuse.liveness.analysis import analyze
from deferfuse.record import recorder

# XLA simplifies a tiny array's op away, and takes long over a large one's.
_TELLING_SIZE = 200


@dataclass(frozen=True)
class Case:
    source: str  # the OpInfo entry or extra call
    plan: Plan

    def __str__(self):
        read = (self.plan.storages[storage] for storage in self.plan.reads)
        types = ", ".join(f"{each.dtype}{list(each.shape)}" for each in read)
        return (
            f"{self.source}: {self.plan.name}({types[:120]}) -> {self.plan.result_types[0].dtype}"
        )


def plans_of(call):
    """The plans that are made for `call()`, whose results die before anything is compiled."""
    plans, make_plan = [], recorder.make_plan

    def noting(*arguments):
        made = make_plan(*arguments)
        plans.append(made.plan)
        return made

    with (
        mock.patch.object(recorder, "make_plan", noting),
        torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE),
        warnings.catch_warnings(action="ignore"),
    ):
        # The other sweep judges which calls may raise.
        with contextlib.suppress(Exception):
            call()
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()
    return [plan for plan in plans if plan.steps]


def opinfo_cases(name, dtype, sample_count):
    from tests.opinfo import samples

    entry = samples.entries()[name]

    def run(sample):
        sample = sample.to("tpu")
        results = sample.differentiable_part(entry(*sample.arguments, **sample.keywords))
        if outputs := [each for each in samples.tensors(results) if each.requires_grad]:
            inputs = [each for each in sample.tensors() if each.requires_grad]
            weights = [torch.empty_like(each) for each in outputs]
            torch.autograd.grad(outputs, inputs, weights, allow_unused=True)

    if dtype not in entry.supported_dtypes("cpu"):
        return []
    gradients = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with warnings.catch_warnings(action="ignore"):
        found = samples.samples_of(entry, dtype, 0, requires_grad=gradients)
    found = [each for each in found if all(tensor.numel() for tensor in each.tensors())]
    chosen = samples.choose(found, sample_count, 0)
    return [Case(name, plan) for each in chosen for plan in plans_of(lambda each=each: run(each))]


def _kind(argument):
    """What, of a step's argument, may choose another algorithm."""
    if isinstance(argument, list):
        return frozenset(map(_kind, argument))
    if isinstance(argument, View | Number):
        return type(argument), argument.dtype
    if isinstance(argument, Constant):
        return Number, argument.type.dtype
    return argument if isinstance(argument, str | bool | None) else type(argument)


def forms_of(plan):
    return {
        (
            step.rule.name,
            *map(_kind, (*step.arguments, *step.keywords.values(), *step.destinations)),
        )
        for step in plan.steps
    }


def covering(cases, covered):
    """The cases that bring a form that is not among those `covered`, to which they are added."""

    def order(case):
        size = max(each.size for each in case.plan.storages)
        return len(case.plan.steps), abs(size - _TELLING_SIZE)

    for case in sorted(cases, key=order):
        # Each decomposition counts too, since it makes its own indices.
        dtypes = frozenset(each.dtype for each in case.plan.storages)
        forms = forms_of(case.plan) | {(case.plan.name, dtypes)}
        if not forms <= covered:
            covered |= forms
            yield case


def program_of(plans):
    """The plans side by side. Every operand is an argument, so that nothing is folded away."""
    operands = count(FIRST_INPUT, -1)
    words = [word for plan in plans for word in (plan.id, *(next(operands) for _ in plan.reads))]
    nodes = decode_nodes(words, len(plans), {plan.id: plan for plan in plans})
    return analyze(nodes, range(nodes[-1].values.stop), (), [0] * nodes[-1].offset_slots.stop)
