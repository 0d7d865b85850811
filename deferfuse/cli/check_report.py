"""The text that `deferfuse check` prints."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from deferfuse.diagnostics import stand_ins
from deferfuse.diagnostics.findings import Row
from deferfuse.diagnostics.target_reports import in_units

# Strict mode has a graph for each distinct op.
_MOST_ROWS, _MOST_SHORTAGES = 30, 3
_QUIET_SECONDS = 10.0
_USES = {
    stand_ins.BRANCH: "a branch depended on one",
    stand_ins.SIZE: "a size, an index or a branch depended on one",
    stand_ins.VALUE: "only read",
}


class Progress:
    """One line that a terminal rewrites. A log gets a line now and then."""

    def __init__(self) -> None:
        self._due = 0.0

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"{text}\x1b[K", end="\r", file=sys.stderr, flush=True)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _QUIET_SECONDS
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        self._due = 0.0
        if sys.stderr.isatty():
            self.show("")


def _largest(rows: list[Row], count: int) -> list[Row]:
    """All that were refused, and the largest others, in their order."""
    ranked = sorted(rows, key=lambda row: -row.peak_hbm_bytes)
    chosen = {id(row) for row in ranked[:count]}
    return [row for row in rows if id(row) in chosen or not row.compiles]


def _graphs(found: dict[str, Any]) -> Iterator[str]:
    capacity = found["capacity_bytes"]
    lines = [["last op", "ops", "launches", "peak HBM", f"of {in_units(capacity)}"]]
    lines[0] += ["FLOPs", "compile time", "verdict"]
    shown = _largest([Row(**each) for each in found["graphs"]], _MOST_ROWS)
    for row in shown:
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
    if hidden := len(found["graphs"]) - len(shown):
        yield f"and {hidden} graphs with lower peaks, which --json lists"


def _totals(found: dict[str, Any]) -> Iterator[str]:
    each = f" on each of {found['chips']} chips" * (found["chips"] > 1)
    yield f"\nPeak HBM{each}: {in_units(found['peak_hbm_bytes'])}"
    for name, size in found["memory"].items():
        yield f"  {name.replace('_', ' '):16}{in_units(size):>11}"
    step = found["step"]
    if not step["is_whole_script"]:
        yield f"Peak HBM in a steady step: {in_units(found['steady_peak_hbm_bytes'])}"
    yield (
        f"{'The script' if step['is_whole_script'] else 'A step'} takes at least "
        f"{1000 * step['least_seconds']:.4g} ms: {step['flops']:.3g} FLOPs and "
        f"{in_units(step['bytes_moved'])} moved, in {step['launches']} launches."
    )


def table(found: dict[str, Any]) -> Iterator[str]:
    yield from _graphs(found)
    if found["graphs"]:
        yield from _totals(found)
    if found["shapes_only"]:
        yield f"\nReads that got stand-in values:{'' if found['stand_ins'] else ' none'}"
    for each in found["stand_ins"]:
        yield f"  {each['count']} x {each['line']}: {_USES[each['use']]}"
    if found["stopped_at"]:
        yield f"The script was ended at {found['stopped_at']}, where it might have looped for ever."
    yield f"\nFallbacks to the CPU:{'' if found['fallbacks'] else ' none'}"
    for each in found["fallbacks"]:
        yield f"  {each['count']} x {each['op']} at {each['line']}: {each['reason']}"
    passed = sum(row["fits"] for row in found["graphs"])
    yield (
        f"{passed} of {len(found['graphs'])} graphs compile for {found['target']} and fit. "
        "The figures are the compiler's estimates."
    )


def problems(found: dict[str, Any]) -> Iterator[str]:
    rows = [Row(**each) for each in found["graphs"] if each["problem"]]
    yield from (str(row.problem) for row in _largest(rows, _MOST_SHORTAGES))
    if found["dominates"]:
        yield found["dominates"]
    if found["script_status"]:
        yield f"The script ended with status {found['script_status']}; later graphs are unchecked."
    elif found["stopped_at"] and found["step"]["is_whole_script"]:
        yield f"The script was ended at {found['stopped_at']}; later graphs are unchecked."
    elif not found["graphs"]:
        yield "Nothing was checked: the script ran no op on the tpu device or in defer_and_fuse()."
