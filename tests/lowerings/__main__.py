"""Compile every lowering for a target. For a TPU, also look for 64-bit arithmetic of our own."""

import argparse
import sys
from fnmatch import fnmatchcase
from functools import partial

import torch

from deferfuse import config
from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client
from deferfuse.diagnostics.survey import planning_for
from deferfuse.ops import limits, registry
from tests.lowerings import cases, sweep
from tests.lowerings.extras import EXTRAS

DTYPES = "float32,bfloat16,int32,int64,bool"


class _Passed(set):
    """Kept in a file, so that a run compiles only the modules that have changed since the last."""

    def __init__(self):
        self.path = config.user_cache_folder() / "lowerings-that-compiled.txt"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(self.path.read_text().split() if self.path.exists() else ())

    def add(self, digest):
        super().add(digest)
        with self.path.open("a") as file:
            print(digest, file=file)


def _parse():
    parser = argparse.ArgumentParser("python -m tests.lowerings", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="names or globs, such as add 'linalg.*'")
    add("--target", choices=targets.TARGETS, default="v6e")
    add("--dtypes", default=DTYPES, help="comma-separated")
    add("--samples", type=int, default=8, help="a seeded choice of this many for each entry")
    add("--again", action="store_true", help="neither skip nor note the modules that pass")
    add("--leaks-only", action="store_true", help="compile nothing")
    options = parser.parse_args()
    for name in options.dtypes.split(","):
        if not isinstance(getattr(torch, name, None), torch.dtype):
            parser.error(f"{name} is not a dtype")
    return options


def _cases(options, dtype):
    from tests.opinfo import samples

    def chosen(names):
        return [name for name in names if any(fnmatchcase(name, each) for each in options.entries)]

    for name in chosen(samples.entries()):
        yield from cases.opinfo_cases(name, dtype, options.samples)
    for name in chosen(EXTRAS):
        yield from (cases.Case(name, plan) for plan in cases.plans_of(partial(EXTRAS[name], dtype)))


def main():
    options = _parse()
    passed, covered, problems, rows = set() if options.again else _Passed(), set(), 0, []
    with planning_for(options.target):
        for name in options.dtypes.split(","):
            found = list(cases.covering(list(_cases(options, getattr(torch, name))), covered))
            print(f"{name}: {len(found)} cases", flush=True)
            lines = 0
            for line in sweep.problems(options.target, found, passed, not options.leaks_only):
                print(line, flush=True)
                lines += 1
            used = {step.rule.name for case in found for step in case.plan.steps}
            rows.append(f"| {name} | {len(used)} | {len(found)} | {lines} |")
            problems += lines
    print("\n| dtype | lowerings | cases | problems |\n|---|---|---|---|", *rows, sep="\n")
    if options.entries == ["*"] and options.dtypes == DTYPES:
        lowerings, backend = registry.LOWERINGS.values(), client.backend_of(options.target)
        declined = {
            each.name for each in lowerings if limits.declines(backend, each, [torch.float32])
        }
        # Collectives need a slice, and tests/distributed compiles them for one.
        names = {each.name for each in lowerings if not each.effect} - declined
        missed = sorted(names - {form[0] for form in covered})
        print(f"\n{len(names) - len(missed)} of {len(names)} lowerings were reached.")
        print(f"On {options.target} these fall back instead: {', '.join(sorted(declined))}.")
        for name in missed:
            print(f"NOT REACHED {name}: add a call to tests/lowerings/extras.py")
        problems += len(missed)
    return int(bool(problems) or not covered)


if __name__ == "__main__":
    sys.exit(main())
