"""Finds the recipe for a region, and decides what to compile when there is none."""

from dataclasses import dataclass, field, replace
from typing import Any, cast
from weakref import WeakValueDictionary

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.probation import Probation
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import ROAMING, SLIDING, Program
from deferfuse.graph.region import Graph, Region, decode, program_length, unpack
from deferfuse.liveness.analysis import analyze
from deferfuse.liveness.donation import safe_donors
from deferfuse.ops.interpreting import Interpreter
from deferfuse.runtime import options
from deferfuse.runtime.compiling.building import Compiled
from deferfuse.runtime.floor.places import sprawls
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipes import Recipe, is_worth_overlap, window_of
from deferfuse.runtime.resizing import Precedent, pattern_of
from deferfuse.shapes.policy import size_policy
from deferfuse.shapes.size_models import Padding

_MOST_NODES = 1_000_000
# For recipes that have not been needed again after an eviction. It holds a few of the longest.
_MOST_NEW_NODES = 2**15
_RECIPE_COST = 64  # in nodes
# Beyond this many live sets for one op sequence, liveness flickers, as reference cycles make it.
_MOST_VARIANTS = 6
# A smaller program compiles too quickly to be worth serving with another.
_FEWEST_SHARED_NODES = 16
_NEGLIGIBLE_BYTES = 2**16


@dataclass
class _Family:
    """What has been seen of one op sequence, whatever was live."""

    offsets: list[int]
    live: set[int]  # at any cut
    consumed: set[int]  # at every cut
    programs: list[Program] = field(default_factory=list)
    has_settled: bool = False  # at these sizes, after it had been padded

    def program_for(self, graph: Graph, offsets: list[int]) -> Program:
        self.offsets = moved_offsets(graph, self.offsets, offsets)
        self.live.update(graph.live)
        self.consumed &= graph.consumed
        program = _program_for(graph, self)
        if options.chosen or graph.state:
            return replace(program, options=options.chosen, state=graph.state)
        return program


def moved_offsets(graph: Graph, known: list[int], offsets: list[int]) -> list[int]:
    """Make an input of each offset that differs from what it was."""
    result = list(known)
    for node in graph.nodes:
        for position, view in zip(node.offset_slots, node.plan.offset_views, strict=True):
            if known[position] not in (offsets[position], ROAMING):
                window = window_of(node.plan, view)
                result[position] = (
                    SLIDING if window is not None and window.fits(offsets[position]) else ROAMING
                )
    return result


def _written_bytes(program: Program) -> int:
    """The memory that a launch needs for its results."""
    donated = set(program.donations.values())
    results = enumerate(program.outputs.values())
    return sum(result.nbytes for position, result in results if position not in donated)


def _nearly_serves(earlier: Program, exact: Program, graph: Graph) -> bool:
    """Whether `earlier` is right here and wastes little, as when a loss is no longer kept."""
    operands = list(earlier.inputs)
    needed = _written_bytes(exact)
    return (
        earlier.offsets == exact.offsets
        and earlier.outputs.keys() >= exact.outputs.keys()
        and all(operands[position] in graph.consumed for position in earlier.donations)
        and max(_FEWEST_SHARED_NODES, len(earlier.nodes) * 7 // 8) <= len(exact.nodes)
        and _written_bytes(earlier) - needed <= max(_NEGLIGIBLE_BYTES, needed // 50)
    )


def _program_for(graph: Graph, family: _Family) -> Program:
    if any(node.plan.has_effect for node in graph.nodes):
        return analyze(graph.nodes, graph.live, graph.consumed, family.offsets)
    if len(family.programs) >= _MOST_VARIANTS and len(graph.nodes) > 1:
        return analyze(graph.nodes, family.live, family.consumed, family.offsets)
    exact = analyze(graph.nodes, graph.live, graph.consumed, family.offsets)
    for earlier in family.programs:
        if _nearly_serves(earlier, exact, graph):
            return earlier
    family.programs = [each for each in family.programs if each.offsets == exact.offsets]
    family.programs = [*family.programs, exact][-_MOST_VARIANTS:]
    return exact


def _is_exactly_of(program: Program, graph: Graph) -> bool:
    """Whether it was made for this very graph, and returns no more than is live."""
    own = set(map(id, graph.nodes))
    return len(program.outputs) == len(graph.live) and own.issuperset(map(id, program.nodes))


def _cost(graph: Graph) -> int:
    return len(graph.nodes) + _RECIPE_COST


class RecipeCache:
    def __init__(self) -> None:
        self.recipes: Probation[tuple[bytes, object], Recipe] = Probation(
            _MOST_NODES, _MOST_NEW_NODES
        )
        # A family lasts as long as one of its recipes.
        self._families: WeakValueDictionary[bytes, _Family] = WeakValueDictionary()
        self._precedents: RecentlyUsed[tuple[bytes, object], Precedent] = RecentlyUsed(
            _MOST_NEW_NODES
        )

    def knows(self, region: Region) -> bool:
        return self.recipes.get((region.fingerprint, options.chosen)) is not None

    def find(self, region: Region) -> Recipe:
        name = region.fingerprint, options.chosen
        recipe = self.recipes.get(name)
        if (
            recipe is not None
            and (recipe.offsets == region.offsets or recipe.accepts(region.offsets))
            and (recipe.padding is None or size_policy.is_current(recipe.padding))
        ):
            return recipe
        recipe = self._make(region, recipe)
        self.recipes.put(name, recipe, _cost(recipe.graph))
        return recipe

    def interpreted(self, region: Region) -> Recipe:
        """One that ATen runs, at any offsets."""
        if (recipe := self.recipes.get(name := (region.fingerprint, Interpreter))) is None:
            graph, offsets = decode(region.fingerprint, known_plans), unpack(region.offsets)
            program = analyze(graph.nodes, graph.live, (), [ROAMING] * len(offsets))
            self.recipes.put(name, recipe := Recipe(region, graph, program), _cost(graph))
            if program.nodes:
                recipe.interpreted = Compiled(cast(Any, Interpreter(program)), [])
            # On another thread it would only take turns with the host's Python.
            recipe.may_run_ahead, recipe.is_quick = False, True
        return recipe

    def _family(self, region: Region, graph: Graph, length: int, stale: Recipe | None) -> _Family:
        sequence = region.fingerprint[:length]
        if (family := self._families.get(sequence)) is None:
            offsets = unpack((stale or region).offsets)
            family = self._families[sequence] = _Family(offsets, set(), set(graph.consumed))
        family.has_settled |= bool(stale and stale.padding and stale.padding.has_settled)
        return family

    def _make(self, region: Region, stale: Recipe | None) -> Recipe:
        pattern, plans = pattern_of(region.fingerprint)
        name = pattern, options.chosen
        if (precedent := self._precedents.get(name)) is not None:
            return self._follow(precedent, plans, region, stale)
        if stale is None:
            graph = decode(region.fingerprint, known_plans)
            graph.consumed = safe_donors(graph, is_worth_overlap(graph.nodes))
        else:
            graph = stale.graph
        family = self._family(region, graph, program_length(graph.nodes), stale)
        program = family.program_for(graph, unpack(region.offsets))
        is_exact = family.has_settled or (size_policy.is_automatic and sprawls(program))
        chosen = program if is_exact else size_policy.padded(region, graph, program)
        recipe = Recipe(region, graph, chosen)
        recipe.family = family
        if pattern and recipe.padding and _is_exactly_of(program, graph):
            self._precedents.put(name, Precedent(graph, program, recipe), _cost(graph))
        return recipe

    def _follow(
        self, precedent: Precedent, plans: list[Plan], region: Region, stale: Recipe | None
    ) -> Recipe:
        """If the region is padded as its precedent was, it needs no analysis."""
        graph, resized = precedent.resized(plans, offsets := unpack(region.offsets))
        family = self._family(region, graph, precedent.program_length, stale)
        chosen = resized if family.has_settled else size_policy.padded(region, graph, resized)
        if isinstance(chosen, Padding):
            if offsets != family.offsets:
                family.offsets = moved_offsets(graph, family.offsets, offsets)
            recipe = precedent.recipe_for(region, chosen)
        else:
            program = replace(family.program_for(graph, offsets), remark=chosen.remark)
            recipe = Recipe(region, graph, program)
        recipe.family = family
        return recipe
