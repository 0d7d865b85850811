"""Looks at the modules that a rank launches with a collective in them."""

import contextlib
import re
from functools import cache

import pytest
import torch
import torch.distributed as dist

from deferfuse.diagnostics import target_reports
from deferfuse.distributed import group
from deferfuse.runtime.compiling import building
from deferfuse.runtime.runtime import runtime

launched = []  # the key of each
programs = {}  # by key


def watch():
    follow = runtime._launcher._follow

    def watched(launch, recipe, *others):
        if recipe.program.ranks:
            programs[recipe.key] = recipe.program
            launched.append(recipe.key)
        return follow(launch, recipe, *others)

    runtime._launcher._follow = watched


@cache
def text_of(key):
    return str(building.lower(programs[key])[0])


@contextlib.contextmanager
def identical_modules(stage="OFF"):
    """Yields a list that is filled, at the end, with the modules' StableHLO."""
    torch.tpu.synchronize()
    launched.clear()
    modules = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TPU_SPMD_HANDSHAKE_STAGE", stage)
        patch.setattr(group._world.session, "stage", stage)
        yield modules
        torch.tpu.synchronize()
    modules += map(text_of, launched)
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), modules)
    assert modules and all(each == modules for each in gathered)


def compile_for_a_slice():
    """Every module so far. Those of four ranks are for a v5e 2x2 slice."""
    refusals = []
    for program in programs.values() if dist.get_rank() == 0 else ():
        verdict = target_reports.judge("v5e", program, ("hlo",))
        if verdict.answer.error:
            refusals.append(([node.plan.name for node in program.nodes], verdict.answer.error))
        else:
            assert f"replica_count={len(program.ranks)}" in verdict.answer.hlo
            assert re.search(
                "all-reduce|all-gather|all-to-all|collective-permute", verdict.answer.hlo
            )
    assert programs and not refusals, refusals
    dist.barrier()
