"""Results as Markdown tables and as a chart."""

import math
from collections.abc import Sequence
from html import escape
from statistics import geometric_mean

from bench.contenders import CONTENDERS
from bench.measure import Result
from bench.programs import PROGRAMS, WITHOUT_BFLOAT16
from bench.targets import Results, Verdict, speed
from bench.workloads import MICROBENCHMARKS, WORKLOADS

HEADINGS = (
    "Workload",
    "Contender",
    "Step ms",
    "Quartiles",
    "Speed-up",
    "Host ms",
    "Launches",
    "Compile s",
    "Cold s",
    "Warm s",
    "Peak MiB",
)
_COLOURS = {"fused": "#1f6feb", "compile": "#d9822b", "strict": "#9aa5b1"}


def row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def heading(cells: Sequence[str]) -> str:
    return row(cells) + "\n" + row(["---"] * len(cells))


def _number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return ""
    return f"{value * scale:.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def rows(workload: str, results: dict[str, Result]) -> str:
    """The speed-up is against native eager."""
    lines = []
    for name, result in results.items():
        speed_up = f"{results['native'].median / result.median:.2f}x" if "native" in results else ""
        times = [
            _number(result.median, 1e3),
            f"{_number(result.low, 1e3)} to {_number(result.high, 1e3)}",
        ]
        starts = [result.compile_seconds, result.cold_start, result.warm_start]
        figures = [
            _number(result.host, 1e3),
            _number(result.launches),
            *("" if each is None else f"{each:.2f}" for each in starts),
        ]
        title = "" if lines else WORKLOADS[workload].title
        lines.append(
            row(
                [
                    title,
                    CONTENDERS[name].title,
                    *times,
                    speed_up,
                    *figures,
                    f"{result.peak_bytes / 2**20:.0f}",
                ]
            )
        )
    return "\n".join(lines)


def mean_table(results: Results) -> str:
    """Each contender's speed against native eager, over the workloads of each kind that it ran."""
    groups = {
        "Whole programs": [*PROGRAMS],
        "Without bfloat16": WITHOUT_BFLOAT16,
        "Microbenchmarks": [*MICROBENCHMARKS],
    }
    lines = [heading(("Geometric mean", *groups))]
    for name, contender in CONTENDERS.items():
        kinds = [speed(results, kind, name, "native") for kind in groups.values()]
        if name != "native" and max(map(len, kinds)) > 1:
            cells = [
                f"{geometric_mean(each):.2f}x of {len(each)}" if each else "" for each in kinds
            ]
            lines.append(row([contender.title, *cells]))
    return "\n".join(lines)


def verdict_table(verdicts: Sequence[Verdict]) -> str:
    lines = [heading(("Target", "Ratio", "Wanted", "Met"))]
    for each in verdicts:
        wanted = f"at least {each.at_least}" if each.at_least else f"at most {each.at_most}"
        lines.append(
            row([each.title, f"{each.ratio:.2f}", wanted, "yes" if each.is_met else "**no**"])
        )
    return "\n".join(lines)


def chart(results: Results, hardware: str) -> str:
    """Speed against native eager, as bars that grow from 1x on a logarithmic axis."""
    middle, octave, top = 420, 58, 78
    parts = []
    for workload, found in results.items():
        shown = [name for name in _COLOURS if name in found and "native" in found]
        parts.append(
            f'<text x="12" y="{top + 7 * len(shown) + 4}">{WORKLOADS[workload].title}</text>'
        )
        for name in shown:
            ratio = found["native"].median / found[name].median
            end = middle + max(-4.1, min(5.3, math.log2(ratio))) * octave
            parts.append(
                f'<rect x="{min(middle, end):.0f}" y="{top}" '
                f'width="{abs(end - middle):.0f}" height="12" fill="{_COLOURS[name]}"/>'
            )
            parts.append(
                f'<text x="{max(middle, end) + 5:.0f}" y="{top + 10}" '
                f'font-size="11">{ratio:.2f}x</text>'
            )
            top += 14
        top += 12
    for index, (name, colour) in enumerate(_COLOURS.items()):
        parts.append(
            f'<rect x="{12 + 130 * index}" y="50" width="12" height="12" fill="{colour}"/>'
        )
        parts.append(f'<text x="{29 + 130 * index}" y="61">{CONTENDERS[name].title}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {top}" width="780" '
        'font-family="sans-serif" font-size="13">'
        f'<rect width="780" height="{top}" fill="#fff"/>'
        '<text x="12" y="20" font-weight="bold">Speed against native eager PyTorch '
        "(logarithmic; right of the line is faster)</text>"
        f'<text x="12" y="38" fill="#556070">{escape(hardware)}</text>'
        f'<path d="M{middle} 72V{top - 6}" stroke="#1c2430"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
