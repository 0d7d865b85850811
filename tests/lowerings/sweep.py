"""Compiles cases many to a module, and halves a module that fails or is slow."""

import xxhash

from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client
from deferfuse.diagnostics import target_reports
from deferfuse.runtime.compiling import building
from tests.lowerings.cases import program_of
from tests.lowerings.leaks import leaks_of

_BATCH = 12
# Seconds of the compiler's processor time. A 64-bit division takes it 20.
CRAWL = 10.0


def _compile(target, cases):
    """Yield each case with its problem, or with None."""
    program = program_of([case.plan for case in cases])
    error = target_reports.judge(target, program, limit=CRAWL).answer.error
    if error is None or len(cases) == 1:
        yield from ((case, error and " ".join(error.split())[:300]) for case in cases)
    else:
        yield from _compile(target, cases[: len(cases) // 2])
        yield from _compile(target, cases[len(cases) // 2 :])


def problems(target, cases, passed=None, compiles=True):
    """Yield a line for each. `passed` holds, and gains, the digests of modules that compiled."""
    passed, digests = set() if passed is None else passed, {}
    compiler = f"{target} {targets.compiler_version(target)}"
    for case in cases:
        try:
            with client.aiming_at(target):
                module, _ = building.lower(program_of([case.plan]))
        except Exception as error:
            yield f"REFUSED {case}: {' '.join(str(error).split())[:300]}"
            continue
        if targets.is_tpu(target) and (leaks := leaks_of(case.plan, module)):
            yield f"64-BIT {case}: {', '.join(leaks)}"
        digest = xxhash.xxh3_64_hexdigest(f"{compiler}{module}".encode())
        if compiles and digest not in passed and digest not in digests.values():
            digests[case] = digest
    waiting = list(digests)
    for start in range(0, len(waiting), _BATCH):
        for case, error in _compile(target, waiting[start : start + _BATCH]):
            if error is None:
                passed.add(digests[case])
            else:
                yield f"REFUSED {case}: {error}"
