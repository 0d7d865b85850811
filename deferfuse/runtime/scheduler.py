"""Decides how each region runs, and finds its executables."""

import threading
from collections.abc import Iterator

from deferfuse import spans
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.counters import counters
from deferfuse.errors import RecompileError
from deferfuse.graph.region import Region, decode
from deferfuse.liveness.donation import SMALL_BYTES, stages_of
from deferfuse.runtime import options, pieces
from deferfuse.runtime.compiling.pool import Pool
from deferfuse.runtime.faults import Inbox
from deferfuse.runtime.floor.restless import whole_or_divided
from deferfuse.runtime.launches import Launch, launch_of, with_ending
from deferfuse.runtime.pieces import Division, Op, Piece
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes.policy import size_policy

_MOST_STAGED_NODES, _MOST_SHORTCUTS = 2**17, 2**12


class Scheduler:
    """It decides by counts, at the cut, so that no decision depends on the device's pace."""

    def __init__(self, pool: Pool, ids: Iterator[int]) -> None:
        # Guards the recipes, the pool and the order of cuts. Nothing waits while holding it.
        self.lock = threading.RLock()
        self.recipes = RecipeCache()
        self._pool, self._ids = pool, ids
        self._stages: RecentlyUsed[bytes, tuple[list[int], list[Piece]]] = RecentlyUsed(
            _MOST_STAGED_NODES
        )

    def launches_for(self, region: Region, inbox: Inbox) -> list[Launch]:
        """The caller holds the lock."""
        # Strict mode comes here for each op, and nearly always there is nothing to decide.
        known = self._pool.tier1.shortcuts.get(region.fingerprint)
        if known is not None and known[0].offsets == region.offsets and not options.chosen:
            counters.tier1_hits += 1
            return [Launch(region, inbox, known[0], known[1])]
        launch = Launch(region, inbox)
        if region.collective is not None:
            launch.is_shared = launch.awaits_ranks = True
            return [launch]
        with spans.span("cache_lookup"):
            live, stages = self._stages_of(region)
            if stages:
                launch.division = division = Division(region, live, self._ids)
                staged = (launch_of(division, stage, inbox) for stage in stages)
                parts = [part for each in staged for part in self._whole_or_divided(each)]
            else:
                parts = self._whole_or_divided(launch)
        if launch.division is not None:
            return with_ending(launch.division, parts, inbox)
        if launch.compiled and launch.recipe and launch.recipe.is_lone and not options.chosen:
            if len(shortcuts := self._pool.tier1.shortcuts) >= _MOST_SHORTCUTS:
                shortcuts.clear()
            shortcuts[region.fingerprint] = launch.recipe, launch.compiled
        return parts

    def _whole_or_divided(self, launch: Launch) -> list[Launch]:
        chosen = whole_or_divided(launch.region, self.recipes, self._pool, launch.inbox)
        if isinstance(chosen, Recipe):
            self.assign(launch, chosen)
            return [launch]
        launch.division = launch.division or Division(launch.region, chosen.graph.live, self._ids)
        parts = []
        for part, recipe in chosen.launches(launch.division, launch.piece, launch.inbox):
            # Each layer runs a piece at one size, which is no sign that the size will stay.
            self.assign(part, recipe, settles=False)
            parts.append(part)
        return parts

    def _stages_of(self, region: Region) -> tuple[list[int], list[Piece]]:
        """Its live values and its stages, unless it had better run whole."""
        # State that is small beside the work is simply not donated.
        if region.updated_bytes <= max(SMALL_BYTES, region.made_bytes // 4):
            return [], []
        if (known := self._stages.get(region.fingerprint)) is None:
            graph = decode(region.fingerprint, known_plans)
            runs = ([*map(Op.of, stage)] for stage in stages_of(graph) or ())
            known = graph.live, pieces.split(runs, pieces.kept_by(region, graph.live))
            self._stages.put(region.fingerprint, known, len(graph.nodes) + 16)
        return known

    def assign(self, launch: Launch, recipe: Recipe, settles: bool = True) -> None:
        """Start on the recipe's executable, unless that is at hand. The caller holds the lock."""
        launch.recipe = recipe
        recipe.program.launches += 1
        if (compiled := recipe.interpreted or self._pool.tier1.get(recipe.key)) is not None:
            counters.tier1_hits += not recipe.interpreted
        elif recipe.program.nodes:
            launch.job = self._pool.request(recipe)
        while size_policy.foreseen:
            padding = size_policy.foreseen.pop()
            self._pool.prepare(Recipe(padding.region, padding.graph, padding))
        launch.compiled, launch.is_prepared = compiled, launch.job is None
        if recipe.padding is not None:
            size_policy.note_launch(
                launch.region, recipe.padding, settles and not self._pool.forbidden
            )

    def prepare(self, launch: Launch) -> None:
        """Wait for a launch's executable. Several threads may, and none holds a lock."""
        with self.lock:
            if launch.is_prepared or launch.error is not None:
                return
            if launch.job is None:
                self.assign(launch, launch.recipe or self.recipes.find(launch.region))
            if (job := launch.job) is None:
                return
        job.wait()
        with self.lock:
            if launch.job is not job:
                return
            try:
                launch.compiled, launch.is_prepared = self._pool.finish(job), True
            except Exception as error:
                if isinstance(error, RecompileError) or (padding := job.recipe.padding) is None:
                    launch.error = error
                else:
                    padding.model.refuse(padding, error)
                    launch.recipe = None
            launch.job = None
