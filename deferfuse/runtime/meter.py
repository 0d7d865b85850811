"""Counts the bytes that the device holds for values, and their peak.

PjRt keeps no figures for the CPU, and elsewhere its peak cannot be reset.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.graph.region import Region


@dataclass(frozen=True, slots=True)
class Footprint:
    """What each launch of one recipe takes."""

    inputs: list[int | None]  # the bytes of each
    results: list[int]  # the bytes of each that is kept, by place
    kept: int
    working: int  # all its results and temporaries, less the inputs that it reuses

    @classmethod
    def measure(
        cls,
        executable: Executable,
        inputs: list[int | None],
        results: Mapping[int, Buffer],
        transient: Iterable[int],
    ) -> "Footprint":
        """`results` are those of one launch, by place."""
        sizes = {place: size_of(buffer) for place, buffer in results.items()}
        working = sum(sizes.values()) + executable.working_bytes
        for place in transient:
            sizes.pop(place, None)
        return cls(
            inputs, [*map(sizes.__getitem__, range(len(sizes)))], sum(sizes.values()), working
        )


NOTHING = Footprint([], [], 0, 0)


def size_of(buffer: Buffer) -> int:
    """With the padding that the device's layout adds."""
    return int(buffer.on_device_size_in_bytes())


class MemoryFigures(NamedTuple):
    used: int
    peak: int
    allocated: int
    freed: int
    values: int


class Meter:
    """A running count. Threads may disturb it, so figures for the user are counted anew."""

    __slots__ = ("allocated", "peak", "sizes", "used", "used_at_reset")

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by the value's id
        self.used = self.peak = 0
        self.allocated = self.used_at_reset = 0  # since the totals were last reset

    def launched(self, region: Region, footprint: Footprint) -> None:
        # Strict mode runs this for each op.
        used = self.used
        if used + footprint.working > self.peak:
            self.peak = used + footprint.working
        self.sizes.update(enumerate(footprint.results, region.first))
        self.used = used + footprint.kept
        self.allocated += footprint.kept

    def expect(self, footprint: Footprint) -> None:
        """For a launch whose results are no values yet."""
        self.peak = max(self.peak, self.used + footprint.working)

    def add(self, identity: int, buffer: Buffer) -> None:
        size = size_of(buffer)
        self.used += size - self.sizes.get(identity, 0)
        self.sizes[identity] = size
        self.allocated += size
        self.peak = max(self.peak, self.used)

    def figures(
        self, table: Mapping[int, Buffer], reset_peak: bool, reset_totals: bool
    ) -> MemoryFigures:
        self.recount(table)
        if reset_peak:
            self.peak = self.used
        if reset_totals:
            self.allocated, self.used_at_reset = 0, self.used
        freed = max(0, self.used_at_reset + self.allocated - self.used)
        return MemoryFigures(self.used, self.peak, self.allocated, freed, len(self.sizes))

    def recount(self, table: Mapping[int, Buffer]) -> None:
        """Measure the buffers themselves, since a failure or Ctrl-C can come between the counts."""
        self.sizes = {
            identity: size_of(buffer)
            for identity, buffer in list(table.items())
            if not buffer.is_deleted()
        }
        self.used = sum(self.sizes.values())
        self.peak = max(self.peak, self.used)
