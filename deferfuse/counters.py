"""The counts behind `deferfuse.stats()`."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    """What has happened since the process began or `reset_stats()` was called."""

    recorded_ops: int = 0
    eliminated_ops: int = 0
    pending_ops: int = 0
    launches: int = 0
    guesses: int = 0
    misses: int = 0
    replays: int = 0
    compiles: int = 0
    compile_seconds: float = 0.0
    tier1_hits: int = 0
    tier2_hits: int = 0
    tier3_hits: int = 0
    fallbacks: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    materializations: dict[str, int] = field(default_factory=lambda: defaultdict(int))


# Tapes count their own ops, so `recorded_ops` here is only what `reset_stats` took off.
counters = Stats()
