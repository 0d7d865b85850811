"""Gathers the graphs that code would launch on a TPU, while it runs on the local platform."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from deferfuse.backends.pjrt import client
from deferfuse.cache.key import CacheKey, key_of
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.record import device, startup
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.building import options_key
from deferfuse.runtime.journal import journal
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes.size_models import BoundedRecipe


@dataclass
class Sighting:
    key: CacheKey  # on the local platform
    program: Program
    # Where `program` is padded: what the runtime falls back on if that cannot be compiled.
    exact: Program | None = None
    launches: int = 0
    # The most that tensors which the program does not read held on the device at its launch.
    other_bytes: int = 0


@dataclass
class Survey:
    graphs: dict[CacheKey, Sighting] = field(default_factory=dict)
    fallbacks: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # as the journal's
    _sizes: dict[int, int] = field(default_factory=dict)  # of the device's values, by id
    _last: tuple[int, CacheKey] | None = None

    def _bytes_held(self, ignored: set[int]) -> int:
        # Asking every buffer at every launch would be slower than the launches.
        sizes, table = self._sizes, launcher.buffers
        for identity in sizes.keys() - table.keys():
            del sizes[identity]
        for identity in table.keys() - sizes.keys():
            sizes[identity] = table[identity].aval.size * table[identity].dtype.itemsize
        return sum(sizes.values()) - sum(sizes.get(identity, 0) for identity in ignored)

    def _sighting(self, recipe: Recipe) -> Sighting:
        exact = recipe.exact if isinstance(recipe, BoundedRecipe) else None
        return self.graphs.setdefault(recipe.key, Sighting(recipe.key, recipe.program, exact))

    def see(self, region: Region, recipe: Recipe | None = None) -> None:
        recipe = recipe or launcher.book.find(region)
        if recipe.program.nodes and (region.first, recipe.key) != self._last:
            self._last = region.first, recipe.key
            sighting = self._sighting(recipe)
            sighting.launches += 1
            read = [region.inputs[FIRST_INPUT - operand] for operand in recipe.program.inputs]
            others = self._bytes_held({*read, *region.dropped})
            sighting.other_bytes = max(sighting.other_bytes, others)

    def see_what_is_left(self) -> None:
        """Add the regions that a failure holds up, and the ops that nothing has read."""
        with launcher.lock:
            launcher.catch_up()
            for recipe in map(launcher.book.find, launcher.queue):
                if recipe.program.nodes:
                    self._sighting(recipe)
        for program in startup.pending_programs(()):
            key = key_of(program, options_key())
            self.graphs.setdefault(key, Sighting(key, program))


@contextlib.contextmanager
def planning_for_a_tpu() -> Iterator[None]:
    """Every thread's ops fall back where a TPU's would."""
    # The device is not started here, since a script may yet set the variables that it reads.
    is_outermost = not client.plan_for_a_tpu(True)
    if is_outermost:
        Recorder.forget_signatures()
    try:
        yield
    finally:
        if is_outermost:
            client.plan_for_a_tpu(False)
            Recorder.forget_signatures()


@contextlib.contextmanager
def surveying() -> Iterator[Survey]:
    """The survey is complete when the block ends."""
    survey, earlier = Survey(), Counter(journal.all_fallbacks)
    with planning_for_a_tpu():
        launcher.observe(survey.see)
        try:
            yield survey
            if device.is_started():
                survey.see_what_is_left()
        finally:
            launcher.observe(None)
    survey.fallbacks = journal.all_fallbacks - earlier
