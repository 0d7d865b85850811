"""Gathers the graphs that code would launch on a target, while it runs on the local platform."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch.optim.optimizer import register_optimizer_step_post_hook

from deferfuse.backends.pjrt import client
from deferfuse.cache.key import CacheKey, key_of
from deferfuse.diagnostics.holdings import Holdings, Owners
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.record import native, startup
from deferfuse.record.frontend import own_frontends, pending_programs
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.compiling.building import options_key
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
    holdings: Holdings = field(default_factory=Holdings)  # of all tensors, at that launch
    # `other_bytes` at its last launch. One that can start ahead does so beside more tensors.
    steady_other_bytes: int = 0


@dataclass
class Survey:
    graphs: dict[CacheKey, SurveyedGraph] = field(default_factory=dict)
    fallbacks: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # as the journal's
    # The launches between an optimizer's last two steps.
    step: Counter[CacheKey] = field(default_factory=Counter)
    owners: Owners = field(default_factory=Owners)
    show: Callable[[str], None] = lambda progress: None
    _last: tuple[int, CacheKey] | None = None
    _launches_at: dict[int, Counter[CacheKey]] = field(default_factory=dict)  # by optimizer
    _ending: set[int] = field(default_factory=set)  # optimizers whose step is the next launch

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
            unwritten = native.shim.unwritten_bytes()
            others = runtime.bytes_held({*read, *region.dropped}) + unwritten
            early = runtime.bytes_held(set(read)) + unwritten
            graph.steady_other_bytes = early if recipe.may_run_ahead else others
            if graph.launches == 1 or others > graph.other_bytes:
                graph.other_bytes, graph.holdings = others, self.owners.measure()
                self.show(f"Running the script: {len(self.graphs)} graphs so far")
            while self._ending:
                self._end_step(self._ending.pop())

    def see_step(self, optimizer: object, *_: object) -> None:
        if any(each.tape.counts()[1] for each in own_frontends()):
            self._ending.add(id(optimizer))
        else:
            self._end_step(id(optimizer))

    def _end_step(self, optimizer: int) -> None:
        launches = Counter({key: graph.launches for key, graph in self.graphs.items()})
        if (earlier := self._launches_at.get(optimizer)) is not None:
            self.step = launches - earlier
        self._launches_at[optimizer] = launches

    def see_what_is_left(self) -> None:
        """Add the regions that a failure holds up, and the ops that nothing has read."""
        for recipe in runtime.held_up():
            if recipe.program.nodes:
                self._graph_of(recipe)
        for program in pending_programs(()):
            key = key_of(program, options_key())
            # Its inputs are counted with it.
            read = sum(each.nbytes for each in program.inputs.values())
            others = max(runtime.bytes_held(()) - read, 0) + native.shim.unwritten_bytes()
            graph = SurveyedGraph(key, program, None, 0, others, self.owners.measure())
            graph.steady_other_bytes = others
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
def surveying(target: str, show: Callable[[str], None] = Survey.show) -> Iterator[Survey]:
    """The survey is complete when the block ends."""
    survey, earlier = Survey(show=show), Counter(journal.all_fallbacks)
    with (
        planning_for(target),
        survey.owners.watching(),
        register_optimizer_step_post_hook(survey.see_step),
    ):
        runtime.observe(survey.see)
        try:
            yield survey
            if startup.is_started():
                survey.see_what_is_left()
        finally:
            runtime.observe(None)
    survey.fallbacks = journal.all_fallbacks - earlier
