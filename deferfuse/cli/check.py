"""`deferfuse check`."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from deferfuse.cache.tiers import Tier, configured_tiers
from deferfuse.cli import scripts
from deferfuse.errors import ConfigurationError

if TYPE_CHECKING:
    from deferfuse.diagnostics.survey import Survey, SurveyedGraph

DEFAULT_TIMEOUT = 1800.0


def target(text: str) -> str:
    from deferfuse.backends.offline import targets

    try:
        return targets.check_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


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
    flops: int
    bytes_moved: int
    compile_seconds: float
    problem: str | None


def _row(target: str, graph: "SurveyedGraph", limit: float, tier: Tier | None) -> Row:
    from deferfuse.diagnostics import target_reports
    from deferfuse.runtime import building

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
        flops=answer.flops,
        bytes_moved=answer.bytes_moved,
        compile_seconds=round(answer.seconds, 3),
        problem=problem,
    )


def findings(
    target: str, survey: "Survey", limit: float = DEFAULT_TIMEOUT, tier: Tier | None = None
) -> dict[str, Any]:
    """Compile each graph of the survey. The result is what `--json` prints."""
    from deferfuse.diagnostics import target_reports

    rows: list[Row] = []
    for graph in survey.graphs.values():
        if sys.stderr.isatty():
            count = f"{len(rows) + 1} of {len(survey.graphs)}"
            print(f"Compiling graph {count} for {target}", end="\r", file=sys.stderr, flush=True)
        rows.append(_row(target, graph, limit, tier))
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    return {
        "target": target,
        "ok": all(row.problem is None for row in rows),
        "capacity_bytes": target_reports.capacity(target),
        "peak_hbm_bytes": max((row.peak_hbm_bytes for row in rows), default=0),
        "graphs": [asdict(row) for row in rows],
        "fallbacks": [
            {"op": op, "line": line, "reason": reason, "count": count}
            for (op, line, reason), count in survey.fallbacks.items()
        ],
    }


def _table(found: dict[str, Any]) -> Iterator[str]:
    from deferfuse.diagnostics.target_reports import in_units

    capacity = found["capacity_bytes"]
    lines = [["last op", "ops", "launches", "peak HBM", f"of {in_units(capacity)}"]]
    lines[0] += ["FLOPs", "compile time", "verdict"]
    for row in (Row(**each) for each in found["graphs"]):
        memory = [in_units(row.peak_hbm_bytes), f"{row.peak_hbm_bytes / capacity:.1%}"]
        lines.append(
            [
                f"{row.last_op} at {row.line}",
                str(row.ops),
                str(row.launches),
                *(memory if row.compiles else ["-", "-"]),
                f"{row.flops:.3g}" if row.fits or row.flops else "-",
                f"{row.compile_seconds:.1f} s",
                "ok" if row.fits else "DOES NOT FIT" if row.compiles else "REFUSED",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *figures, last in lines:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last])
    yield f"\nFallbacks to the CPU:{'' if found['fallbacks'] else ' none'}"
    for each in found["fallbacks"]:
        yield f"  {each['count']} x {each['op']} at {each['line']}: {each['reason']}"
    passed = sum(row["fits"] for row in found["graphs"])
    yield (
        f"{passed} of {len(found['graphs'])} graphs compile for {found['target']} and fit. "
        "The figures are the compiler's estimates."
    )


def _problems(found: dict[str, Any]) -> Iterator[str]:
    yield from (row["problem"] for row in found["graphs"] if row["problem"])
    if found["script_status"]:
        yield f"The script ended with status {found['script_status']}; later graphs are unchecked."
    elif not found["graphs"]:
        yield "Nothing was checked: the script ran no op on the tpu device or in defer_and_fuse()."


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """By descriptor, which covers C code and child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _tier3() -> Tier:
    for tier in configured_tiers():
        if tier.number == 3:
            return tier
    raise ConfigurationError("--write-cache needs TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT.")


def run(options: argparse.Namespace) -> int:
    from deferfuse.backends.offline import targets

    script = scripts.find(options.script)
    targets.require_compiler(options.target)
    tier = _tier3() if options.write_cache else None
    from deferfuse.diagnostics.survey import surveying

    quiet = _output_to_stderr() if options.json else contextlib.nullcontext()
    # While the script's variables live, so do the ops that they are waiting for.
    variables: dict[str, Any] = {}
    with quiet, surveying(options.target) as survey:
        status = scripts.run(script, options.arguments, variables)
    variables.clear()
    found = findings(options.target, survey, options.timeout, tier) | {"script_status": status}
    problems = list(_problems(found))
    if tier is not None:
        tier.flush()
        if tier.has_failed:
            problems.append(f"The executables could not be written to {tier.store.location}.")
    found |= {"ok": not problems, "problems": problems}
    print(json.dumps(found, indent=1) if options.json else "\n".join(_table(found)), flush=True)
    for problem in problems:
        print(f"deferfuse: {problem}", file=sys.stderr)
    return int(bool(problems))
