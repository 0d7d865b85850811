"""Looks at what the runtime has done and has pending, without changing it."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING

import torch

from deferfuse.counters import Stats, counters
from deferfuse.diagnostics.explanation import Explanation
from deferfuse.record import startup
from deferfuse.runtime.journal import journal

if TYPE_CHECKING:
    from deferfuse.diagnostics.target_reports import TargetReport


def _tape_counts() -> tuple[int, int]:
    """The recorded and the pending ops, once the compiles under way are done and counted."""
    if not startup.is_started():
        return 0, 0
    from deferfuse.record.frontend import frontends
    from deferfuse.runtime.runtime import runtime

    runtime.catch_up()
    counts = [frontend.tape.counts() for frontend in list(frontends)]
    return sum(recorded for recorded, _ in counts), sum(pending for _, pending in counts)


def stats() -> Stats:
    """A snapshot of the counts since the process began or `reset_stats()` was called."""
    recorded, pending = _tape_counts()
    return replace(
        counters,
        recorded_ops=counters.recorded_ops + recorded,
        pending_ops=pending,
        fallbacks=dict(counters.fallbacks),
        materializations=dict(counters.materializations),
    )


def reset_stats() -> None:
    """Zero the counts and empty `explain()`. Pending ops and the caches stay as they are."""
    recorded, _ = _tape_counts()
    journal.clear()
    zero = Stats(recorded_ops=-recorded)
    for field in fields(Stats):
        setattr(counters, field.name, getattr(zero, field.name))


def explain() -> Explanation:
    """Why each cut, compile and fallback happened. Print the result, or `save` it as a page."""
    return Explanation(journal, stats())


def _require_tensors(function: str, tensors: tuple[torch.Tensor, ...]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{function} takes tensors, not {type(tensor).__name__}.")


def stablehlo(*tensors: torch.Tensor) -> str:
    """The StableHLO that would compute `tensors`, or all that is pending, without running it.

    It is empty if none of them is pending.
    """
    _require_tensors("stablehlo", tensors)
    if not startup.is_started():
        return ""
    from deferfuse.record.frontend import pending_programs
    from deferfuse.runtime.compiling import building

    return "\n".join(str(building.lower(program)[0]) for program in pending_programs(tensors))


def compile_for(target: str, *tensors: torch.Tensor) -> "TargetReport":
    """Compile what is pending for `tensors`, or for all, for a chip that need not be here.

    Nothing runs, and the ops stay pending. A graph that the compiler refuses raises CompileError.
    """
    from deferfuse.backends.offline import targets

    target = targets.check_name(target)
    _require_tensors("compile_for", tensors)
    targets.require_compiler(target)
    startup.start()
    from deferfuse.diagnostics import target_reports
    from deferfuse.record.frontend import pending_programs

    programs = pending_programs(tensors)
    if not programs:
        raise ValueError(
            "compile_for found no pending op. Make the tensors in DeferAndFuse mode or inside "
            "`with deferfuse.defer_and_fuse():`, and call it before anything reads them."
        )
    return target_reports.report(target, programs)
