"""Runs a region that is not compiled whole: by its layers, by ATen, or as chains and lone ops."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.cuts import Reason
from deferfuse.graph.region import WORD, Graph, Region, decode
from deferfuse.ops.interpreting import is_interpreted
from deferfuse.runtime import pieces
from deferfuse.runtime.compiling.pool import Pool
from deferfuse.runtime.faults import Inbox
from deferfuse.runtime.floor import chains
from deferfuse.runtime.floor.arrangement import arrange
from deferfuse.runtime.floor.chains import Chain
from deferfuse.runtime.floor.habits import Habits
from deferfuse.runtime.floor.places import ADVANCE, Way, places
from deferfuse.runtime.journal import journal
from deferfuse.runtime.launches import Launch, launch_of
from deferfuse.runtime.pieces import Division, Op, Piece
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes.policy import size_policy

_SMALL_BYTES = 2**18
_SPLITS_TO_WARN = 32

_known_pieces: RecentlyUsed[tuple[bytes, bytes, Way], list[Piece]] = RecentlyUsed(2**16)


@dataclass
class Divided:
    """A region that is to run in pieces."""

    way: Way
    graph: Graph
    habits: Habits
    recipes: RecipeCache
    pool: Pool

    def launches(
        self, division: Division, stage: Piece | None, inbox: Inbox
    ) -> Iterator[tuple[Launch, Recipe]]:
        """For the region or a stage. Each choice counts on the compiles of the earlier ones."""
        region, is_layered = division.region, self.way is Way.BY_LAYERS
        name = region.fingerprint, stage.fingerprint if stage else b"", self.way
        if (known := _known_pieces.get(name)) is None:
            ops = stage.ops if stage else [*map(Op.of, self.graph.nodes)]
            kept = stage.kept if stage else pieces.kept_by(region, self.graph.live)
            if not is_layered and any(is_interpreted(op.plan) for op in ops):
                groups = groupby(ops, lambda op: is_interpreted(op.plan) or op.values[:1])
                known = pieces.split(([*run] for _, run in groups), kept)
            else:
                ops = arrange(ops, kept, first_unused=len(region.replaced) // WORD)
                if not is_layered:
                    yield from self._by_chains(division, ops, kept, inbox)
                    return
                known = pieces.split(chains.layers(ops), kept)
            _known_pieces.put(name, known, len(ops) + 16)
        for piece in known:
            launch = launch_of(division, piece, inbox)
            if not is_layered and all(is_interpreted(op.plan) for op in piece.ops):
                yield launch, self.recipes.interpreted(launch.region)
            else:
                with size_policy.expecting(None if is_layered else _small_lengths(piece)):
                    recipe = self.recipes.find(launch.region)
                yield launch, recipe

    def _by_chains(
        self, division: Division, ops: Sequence[Op], kept: Collection[int], inbox: Inbox
    ) -> Iterator[tuple[Launch, Recipe]]:
        habits, may_learn = self.habits, not self.pool.forbidden
        rare, unsteady = habits.note_sizes(ops, may_learn, self.way is Way.SPRAWLING)
        parts = habits.divide(ops, may_learn)
        runs = pieces.split((ops[part.start : part.stop] for part, _ in parts), kept)
        waiting = deque(zip(runs, (chain for _, chain in parts), strict=True))
        while waiting:
            piece, chain = waiting.popleft()
            launch = launch_of(division, piece, inbox)
            with size_policy.expecting(_varying_in(piece, chain, rare, unsteady)):
                recipe = self.recipes.find(launch.region)
            if chain is None or len(piece.ops) == 1:
                if recipe.program.remark:
                    habits.exact.add(piece.ops[0].plan.template)
            elif not habits.fuses(chain, recipe, self.pool.has(recipe.key), may_learn):
                lone = pieces.split(([op] for op in piece.ops), piece.kept)
                waiting.extendleft((each, None) for each in reversed(lone))
                continue
            yield launch, recipe


def _small_lengths(piece: Piece) -> Collection[int] | None:
    """Of a short vector, such as a permutation, which costs nothing to pad at first sight."""
    arrays = piece.ops[0].plan.storages
    is_short = all(each.ndim == 1 and each.nbytes <= _SMALL_BYTES for each in arrays)
    return {each.size for each in arrays} - {0, 1} if is_short else None


def _varying_in(
    piece: Piece, chain: Chain | None, rare: set[int], unsteady: set[int]
) -> Collection[int]:
    """A size that often comes may be that of a weight, which is padded only if it is small."""
    if chain and len(piece.ops) > 1 and all(link.plan is not None for link in chain):
        return ()
    arrays = (each for op in piece.ops for each in op.plan.storages)
    return unsteady if all(each.nbytes <= _SMALL_BYTES for each in arrays) else rare


def whole_or_divided(
    region: Region, recipes: RecipeCache, pool: Pool, inbox: Inbox
) -> Recipe | Divided:
    """This counts the region, and so is asked once, in the order of cuts."""
    if not size_policy.is_automatic:
        return recipes.find(region)
    places.regions += 1
    choice = None
    if places.are_wary and not recipes.knows(region):
        graph = decode(region.fingerprint, known_plans)
        choice = places.without_recipe([node.plan for node in graph.nodes], not pool.forbidden)
    if choice is None:
        recipe = recipes.find(region)
        is_compiled = pool.has(recipe.key) or not recipe.program.nodes
        if (choice := places.choice_for(recipe, is_compiled, not pool.forbidden)) is None:
            return recipe
        graph = recipe.graph
    place = choice.place
    journal.note_cut(Reason[choice.way.name])
    keeps_changing = len(place.owed) > ADVANCE // 2 or place.advance < ADVANCE // 2
    keeps_changing |= len(place.outlines) > 4 * ADVANCE
    if keeps_changing and choice.way in (Way.RESTLESS, Way.SLIGHT):
        places.last_split = places.regions
        place.splits += 1
        if place.splits == _SPLITS_TO_WARN - 1:
            place.sample = recipes.find(region).program
        elif (earlier := place.sample) is not None:
            place.sample = None
            inbox.advice = journal.advice_on(earlier, recipes.find(region).program, place.splits)
    return Divided(choice.way, graph, place.habits, recipes, pool)
