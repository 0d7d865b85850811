"""Compile every collective over each axis of the usual meshes, for slices of each target."""

import argparse
import math
import sys
from functools import partial
from unittest import mock

import torch

from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import cluster
from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.survey import planning_for
from deferfuse.ops.training import collectives as ops
from deferfuse.record.recorder import Recorder
from tests.lowerings.cases import plans_of, program_of

MESHES = [(8,), (4, 2), (2, 4), (2, 2, 2), (16,), (8, 2), (2, 8), (4, 4), (2, 2, 4)]


def groups_of(mesh):
    """Along each axis, those of the first rank and of the last."""
    ranks = torch.arange(math.prod(mesh)).view(mesh)
    rows = [ranks.movedim(axis, -1).reshape(-1, length) for axis, length in enumerate(mesh)]
    return [tuple(each[place].tolist()) for each in rows for place in (0, -1)]


def calls_over(ranks):
    part, whole = (
        partial(torch.zeros, rows, 128, dtype=torch.bfloat16, device="tpu")
        for rows in (8, 8 * len(ranks))
    )
    return {
        "all_reduce": lambda: ops.ALL_REDUCE([part()], "sum", ops.EVERYONE, ranks=ranks),
        "reduce": lambda: ops.ALL_REDUCE([part()], "max", 1, ranks=ranks),
        "broadcast": lambda: ops.BROADCAST([part()], 1, ranks=ranks),
        "all_gather": lambda: ops.ALL_GATHER([whole()], [part()], ranks=ranks),
        "reduce_scatter": lambda: ops.REDUCE_SCATTER([part()], [whole()], "sum", ranks=ranks),
        "all_to_all": lambda: ops.ALL_TO_ALL([whole()], [whole()], ranks=ranks),
        "send": lambda: ops.TRANSFER([part()], 0, ranks=ranks[:2]),
    }


def programs_over(ranks, size):
    """By name, each with the other ranks imagined for as long as it is looked at."""
    Recorder.forget_signatures()
    with mock.patch.multiple(cluster, _is_imagined=True, _devices=[None] * size):
        for name, call in calls_over(ranks).items():
            yield name, program_of([plan for plan in plans_of(call) if plan.has_effect])


def main():
    parser = argparse.ArgumentParser("python -m tests.lowerings.collectives", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default {' '.join(targets.TARGETS)}")
    parser.add_argument("--meshes", type=int, default=len(MESHES), help="only the first few")
    options = parser.parse_args()
    chosen, refused = [*map(targets.check_name, options.targets or targets.TARGETS)], 0
    meshes = MESHES[: options.meshes]
    groups = {(math.prod(mesh), ranks): None for mesh in meshes for ranks in groups_of(mesh)}
    for target in chosen:
        count = 0
        with planning_for(target):
            for size, ranks in groups:
                for name, program in programs_over(ranks, size):
                    error = target_reports.judge(target, program).answer.error
                    count, refused = count + 1, refused + bool(error)
                    if error:
                        print(f"REFUSED {name} over {ranks} of {size} x {target}: {error[:300]}")
        print(f"{target}: {count} modules, over {len(groups)} groups", flush=True)
    return int(bool(refused))


if __name__ == "__main__":
    sys.exit(main())
