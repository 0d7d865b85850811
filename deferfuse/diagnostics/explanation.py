"""What `deferfuse.explain()` returns. It is imported with torch, so the heavy parts load on use."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from deferfuse.counters import Stats

if TYPE_CHECKING:
    from deferfuse.runtime.journal import Build, Journal

_REASONS = {
    "read": "the host read a value",
    "synchronize": "synchronize was called",
    "optimizer step": "an optimizer step ended",
    "training step": "a forward pass began after a backward pass",
    "repeat": "the ops repeat here",
    "loop exit": "a repeating run of ops ended",
    "length": "the region reached its greatest length",
    "memory": "pending ops held too much uploaded data",
    "fallback": "an op had to run on the CPU",
    "collective": "a collective needed a module of its own, or a fused one began or ended",
    "event": "an event was timed or waited for",
    "block exit": "a defer_and_fuse block ended",
    "strict": "Strict mode launches each op",
    "debug": "Debug mode launches each op",
}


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
            (reason, "every op", count)
            for reason, count in stats.materializations.items()
            if reason not in placed
        ]
        fallbacks = list(journal.fallbacks.items())
        builds = [describe(build) for build in self._builds]
        if (omitted := stats.compiles + stats.tier2_hits + stats.tier3_hits - len(builds)) > 0:
            builds.insert(0, f"({omitted} earlier ones are not kept)")
        self._sections = {
            "Cuts": [f"{line}: {count} x {_REASONS[reason]}" for reason, line, count in cuts],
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
