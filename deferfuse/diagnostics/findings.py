"""What a target's compiler makes of a survey: each graph's verdict, the memory, and the time."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from deferfuse.backends.offline.targets import TARGETS
from deferfuse.cache.tiers import Tier
from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.holdings import share_saved_for_backward
from deferfuse.diagnostics.survey import Survey, SurveyedGraph
from deferfuse.diagnostics.target_reports import in_units
from deferfuse.graph.program import Program
from deferfuse.runtime.compiling import building

_SHARD = "Shard the model over more chips, as with FSDP2"
_SHORTEN = "Use a smaller batch, shorter sequences or activation checkpointing"
_CURES = {
    "weights": f"{_SHARD}, or use a narrower dtype",
    "optimizer_state": f"{_SHARD}, or train fewer weights, as with LoRA",
    "gradients": f"{_SHARD}, or train fewer weights, as with LoRA",
    "activations": _SHORTEN,
    "temporaries": _SHORTEN,
}


@dataclass(frozen=True)
class Row:
    key: str
    ops: int
    last_op: str
    line: str
    launches: int
    compiles: bool
    fits: bool
    peak_hbm_bytes: int  # with the tensors that only wait on the device meanwhile
    graph_hbm_bytes: int
    memory: dict[str, int]  # the peak's parts
    flops: int
    bytes_moved: int
    compile_seconds: float
    problem: str | None


def _parts(graph: SurveyedGraph, program: Program, needed: int) -> dict[str, int]:
    inputs, outputs = list(program.inputs.values()), program.outputs.values()
    edges = sum(each.nbytes for each in (*inputs, *outputs))
    edges = min(needed, edges - sum(inputs[position].nbytes for position in program.donations))
    parts, left = {}, edges + graph.other_bytes
    for name, size in graph.holdings._asdict().items():
        parts[name] = min(size, left)
        left -= parts[name]
    saved = int((needed - edges) * share_saved_for_backward(program))
    return parts | {"activations": left + saved, "temporaries": needed - edges - saved}


def _row(target: str, graph: SurveyedGraph, limit: float, tier: Tier | None) -> Row:
    program, wanted = graph.program, ("executable",) if tier else ()
    outcome = target_reports.judge(target, program, wanted, limit)
    if outcome.answer.error is not None and graph.exact is not None:
        program = graph.exact
        outcome = target_reports.judge(target, program, wanted, limit)
    answer, key = outcome.answer, target_reports.key_on(target, program, graph.key)
    peak, problem = answer.hbm_bytes + graph.other_bytes, None
    if outcome.is_refused:
        problem = target_reports.refusal(target, program, outcome, limit)
    elif answer.out_of_hbm or peak > target_reports.capacity(target):
        problem = target_reports.shortage(target, program, answer.hbm_bytes, graph.other_bytes)
    if tier and answer.executable:
        tier.put(key, building.pack(list(outcome.checks), answer.executable))
    last = program.nodes[-1].plan
    return Row(
        key=str(key),
        ops=len(program.nodes),
        last_op=last.name,
        line=last.line,
        launches=graph.launches,
        compiles=not outcome.is_refused,
        fits=problem is None,
        peak_hbm_bytes=peak,
        graph_hbm_bytes=answer.hbm_bytes,
        memory=_parts(graph, program, answer.hbm_bytes),
        flops=answer.flops,
        bytes_moved=answer.bytes_moved,
        compile_seconds=round(answer.seconds, 3),
        problem=problem,
    )


def _least_seconds(target: str, row: Row) -> float:
    chip = TARGETS[target]
    return max(row.flops / chip.flops_per_second, row.bytes_moved / chip.bytes_per_second)


def _what_dominates(peak: Row) -> str:
    name = max(peak.memory, key=peak.memory.__getitem__)
    return (
        f"The largest part of the peak of {in_units(peak.peak_hbm_bytes)} is "
        f"{name.replace('_', ' ')}, with {in_units(peak.memory[name])}. {_CURES[name]}."
    )


def findings(
    target: str,
    survey: Survey,
    limit: float = float("inf"),
    tier: Tier | None = None,
    show: Callable[[str], None] = lambda progress: None,
) -> dict[str, Any]:
    """Compile each graph of the survey. The result is most of what `check --json` prints."""
    rows = {}
    for number, (key, graph) in enumerate(survey.graphs.items(), 1):
        size = len(graph.program.nodes)
        show(f"Compiling graph {number} of {len(survey.graphs)} for {target}: {size} ops")
        rows[key] = _row(target, graph, limit, tier)
    peak = max(rows.values(), key=lambda row: row.peak_hbm_bytes, default=None)
    step = survey.step or {key: max(row.launches, 1) for key, row in rows.items()}
    steady = [rows[key].graph_hbm_bytes + survey.graphs[key].steady_other_bytes for key in step]
    is_short = peak is not None and peak.compiles and not peak.fits
    return {
        "target": target,
        "ok": all(row.problem is None for row in rows.values()),
        "capacity_bytes": target_reports.capacity(target),
        "peak_hbm_bytes": peak.peak_hbm_bytes if peak else 0,
        "steady_peak_hbm_bytes": max(steady, default=0),
        "memory": peak.memory if peak else {},
        "dominates": _what_dominates(peak) if peak and is_short else None,
        "step": {
            "is_whole_script": not survey.step,
            "launches": sum(step.values()),
            "flops": sum(count * rows[key].flops for key, count in step.items()),
            "bytes_moved": sum(count * rows[key].bytes_moved for key, count in step.items()),
            "least_seconds": sum(
                count * _least_seconds(target, rows[key]) for key, count in step.items()
            ),
        },
        "graphs": [asdict(row) for row in rows.values()],
        "fallbacks": [
            {"op": op, "line": line, "reason": reason, "count": count}
            for (op, line, reason), count in survey.fallbacks.items()
        ],
    }
