"""What `deferfuse.explain()` returns. It is imported with torch, so the heavy parts load on use."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from deferfuse.counters import Stats
from deferfuse.graph.cuts import Reason

if TYPE_CHECKING:
    from deferfuse.runtime.journal import Build, Journal


def describe(build: "Build") -> str:
    count = len(build.program.nodes)
    ops = build.program.nodes[0].plan.name if count == 1 else f"{count} ops"
    return f"{build.line}: {ops}, {build.outcome} in {build.seconds:.2f} s: {build.cause.text}"


class Explanation:
    """A snapshot of the cuts, compiles and fallbacks since `reset_stats()`."""

    def __init__(self, journal: "Journal", stats: Stats) -> None:
        self._builds = list(journal.builds)
        cuts = [(reason, line, count) for (reason, line), count in list(journal.cuts.items())]
        placed = {reason for reason, _, _ in cuts}
        cuts += [
            (reason, "every op", stats.materializations[reason.label])
            for reason in Reason
            if reason.label in stats.materializations and reason not in placed
        ]
        fallbacks = list(journal.fallbacks.items())
        builds = [describe(build) for build in self._builds]
        if (omitted := stats.compiles + stats.tier2_hits + stats.tier3_hits - len(builds)) > 0:
            builds.insert(0, f"({omitted} earlier ones are not kept)")
        self._sections = {
            "Cuts": [f"{line}: {count} x {reason.description}" for reason, line, count in cuts],
            "Compiles": builds,
            "Fallbacks": [
                f"{line}: {count} x {name}: {reason}" for (name, line, reason), count in fallbacks
            ],
        }

    def __repr__(self) -> str:
        sections = self._sections.items()
        return "\n".join("\n  ".join([title, *(lines or ["none"])]) for title, lines in sections)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page that also draws each region beside its StableHLO."""
        from deferfuse.diagnostics import page

        regions = [(describe(build), build) for build in self._builds]
        Path(path).write_text(
            page.render(self._sections, regions), encoding="utf-8", errors="replace"
        )
