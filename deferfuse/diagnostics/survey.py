"""Gathers the graphs that code would launch on a target, while it runs on the local platform."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from deferfuse.backends.pjrt import client
from deferfuse.cache.key import CacheKey, key_of
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.record import native, startup
from deferfuse.record.frontend import pending_programs
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.building import options_key
from deferfuse.runtime.journal import journal
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.runtime import runtime


@dataclass
class SurveyedGraph:
    key: CacheKey  # on the local platform
    program: Program
    # Where `program` is padded: what the runtime falls back on if that cannot be compiled.
    exact: Program | None = None
    launches: int = 0
    # The most that tensors which the program does not read held on the device at its launch.
    other_bytes: int = 0


@dataclass
class Survey:
    graphs: dict[CacheKey, SurveyedGraph] = field(default_factory=dict)
    fallbacks: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # as the journal's
    _last: tuple[int, CacheKey] | None = None

    def _graph_of(self, recipe: Recipe) -> SurveyedGraph:
        exact = None if recipe.padding is None else recipe.padding.exact
        return self.graphs.setdefault(recipe.key, SurveyedGraph(recipe.key, recipe.program, exact))

    def see(self, region: Region, recipe: Recipe) -> None:
        if recipe.program.nodes and (region.first, recipe.key) != self._last:
            self._last = region.first, recipe.key
            graph = self._graph_of(recipe)
            graph.launches += 1
            read = [region.inputs[FIRST_INPUT - operand] for operand in recipe.program.inputs]
            # Weights that `to_empty` made take no memory here, but will once they are loaded.
            others = runtime.bytes_held({*read, *region.dropped}) + native.shim.unwritten_bytes()
            graph.other_bytes = max(graph.other_bytes, others)

    def see_what_is_left(self) -> None:
        """Add the regions that a failure holds up, and the ops that nothing has read."""
        for recipe in runtime.held_up():
            if recipe.program.nodes:
                self._graph_of(recipe)
        for program in pending_programs(()):
            key = key_of(program, options_key())
            graph = SurveyedGraph(key, program, other_bytes=native.shim.unwritten_bytes())
            self.graphs.setdefault(key, graph)


def _plan_for(target: str | None) -> None:
    if target != client.planned_target():
        client.plan_for(target)
        Recorder.forget_signatures()


@contextlib.contextmanager
def planning_for(target: str) -> Iterator[None]:
    """Every thread's ops fall back where the target's would."""
    # The device is not started here, since a script may yet set the variables that it reads.
    earlier = client.planned_target()
    _plan_for(target)
    try:
        yield
    finally:
        _plan_for(earlier)


@contextlib.contextmanager
def surveying(target: str) -> Iterator[Survey]:
    """The survey is complete when the block ends."""
    survey, earlier = Survey(), Counter(journal.all_fallbacks)
    with planning_for(target):
        runtime.observe(survey.see)
        try:
            yield survey
            if startup.is_started():
                survey.see_what_is_left()
        finally:
            runtime.observe(None)
    survey.fallbacks = journal.all_fallbacks - earlier
