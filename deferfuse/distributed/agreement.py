"""Launches each region that holds a collective, so that its ranks all run the same module.

Nothing that only one rank knows may shape such a module. It donates only inputs that it
overwrites. A lone collective returns all its results and has no offsets. A fused module returns
what is live on any rank, and takes as an input each offset that has moved or differs on any.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from torch.distributed import DistBackendError

from deferfuse.backends.pjrt import client
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.distributed.link import Link, Ranks
from deferfuse.distributed.watchdog import Launched, Watchdog
from deferfuse.frontends.device import scopes
from deferfuse.frontends.device.threads import own_cuts
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.region import FIRST_INPUT, Graph, Node, Region, decode, unpack
from deferfuse.liveness.analysis import analyze
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.runtime import options
from deferfuse.runtime.pieces import Op, Piece, kept_by, split
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipe_cache import moved_offsets
from deferfuse.runtime.recipes import Recipe

_MOST_NODES = 200_000


def is_collective(node: Node | Op) -> bool:
    return node.plan.has_effect and any("ranks" in step.keywords for step in node.plan.steps)


class Policy(NamedTuple):
    """How the pending collectives are to be launched. A region has only one."""

    ranks: Ranks
    seconds: float
    compares: bool = False  # the ranks shake hands before each launch
    remembers: bool = False  # but not again over a fused module that they have agreed on
    insists: bool = False  # and to differ is an error


class _Terms(NamedTuple):
    """What the ranks have needed of one sequence of ops."""

    outputs: list[int]
    offsets: list[int]


@dataclass
class _Known:
    """What follows from a region's fingerprint."""

    graph: Graph
    kept: set[int]  # what outlasts its pieces
    sequence: int
    collective_count: int
    recipe: Recipe | None = None
    terms: _Terms | None = None  # that the recipe was made for

    @cached_property
    def pieces(self) -> list[Piece]:
        """Its collectives, each alone, and the stretches of compute between them."""
        runs = groupby(self.graph.nodes, lambda node: id(node) if is_collective(node) else None)
        return split(([*map(Op.of, run)] for _, run in runs), self.kept)

    @cached_property
    def name(self) -> str:
        return next(node.plan.name for node in self.graph.nodes if is_collective(node))

    @cached_property
    def description(self) -> str:
        nodes = self.graph.nodes
        if len(nodes) > 1:
            return f"{len(nodes)} ops, of which {self.collective_count} are collectives"
        [step] = nodes[0].plan.steps
        tensors = [f"{TO_TORCH[view.dtype]} {list(view.shape)}" for view in step.sources()]
        details = [each for each in step.arguments if isinstance(each, str)]
        details += [
            f"root {each}" for each in step.arguments if isinstance(each, int) and each >= 0
        ]
        return f"{self.name}({', '.join(tensors + details)})"

    @cached_property
    def slices_inputs(self) -> bool:
        sliced = (node for node in self.graph.nodes if node.plan.offset_views)
        return any(operand <= FIRST_INPUT for node in sliced for operand in node.operands)


def _overwritten(graph: Graph) -> set[int]:
    return {
        node.operands[read]
        for node in graph.nodes
        for read in node.plan.replaces
        if read is not None and node.operands[read] <= FIRST_INPUT
    }


def _merged(graph: Graph, terms: list[_Terms], offsets: list[list[int]]) -> _Terms:
    pattern = [min(each) for each in zip(*(term.offsets for term in terms), strict=True)]
    # Twice: an offset that one rank makes an input must then suit the ranks before it.
    for actual in offsets * 2:
        pattern = moved_offsets(graph, pattern, actual)
    return _Terms(sorted({value for term in terms for value in term.outputs}), pattern)


class Agreement:
    """The queue's `Collective`. One thread at a time calls it for each launch."""

    def __init__(self, link: Link, watchdog: Watchdog) -> None:
        self.link, self.watchdog = link, watchdog
        self.policy = Policy((), 0)
        self.recorded = self.launched = 0  # counts of collectives
        self._known: RecentlyUsed[bytes, _Known] = RecentlyUsed(_MOST_NODES)
        self._terms: RecentlyUsed[int, _Terms] = RecentlyUsed(_MOST_NODES)
        self._agreed: set[CacheKey] = set()
        self._introduced: set[Ranks] = set()

    @property
    def is_pending(self) -> bool:
        return self.launched < self.recorded

    def expect(self, policy: Policy) -> None:
        """The next collective that this thread records has this policy."""
        self.policy = policy
        own_cuts().tape.attach(self)

    def exchange(self, policy: Policy, topic: str, note: Any, task: str) -> list[Any]:
        """What each rank has to say on `topic`."""
        answers = self.link.meet(policy.ranks, [topic, note], policy.seconds, task)
        if any(other != topic for other, _ in answers):
            raise DistBackendError(
                f"tpu_dist: the ranks are out of step at {task}. They must call the same "
                "collectives in the same order, in the same mode and the same spmd_safe scopes."
            )
        return [note for _, note in answers]

    def _look_up(self, region: Region) -> _Known:
        known = self._known.get(region.fingerprint)
        if known is None:
            graph = decode(region.fingerprint, known_plans)
            # By the nodes, since a compiled graph's number on the tape is this process's own.
            sequence = fingerprint([(node.plan.id, node.operands) for node in graph.nodes])
            count = sum(map(is_collective, graph.nodes))
            known = _Known(graph, kept_by(region, graph.live), sequence, count)
            self._known.put(region.fingerprint, known, len(graph.nodes) + 16)
        return known

    def agree(self, region: Region) -> Recipe | tuple[Graph, list[Piece]]:
        known, complaint = self._look_up(region), None
        is_lone = len(known.graph.nodes) == 1
        while self.policy.compares and (difference := self._shake_hands(region, known)):
            complaint = difference
            # A lone collective waits for the ranks that have a region to split.
            if not is_lone:
                break
        if complaint is not None and self.policy.insists:
            scopes.differences.append(complaint)
        if is_lone or (self.policy.compares and complaint is None):
            return self._recipe(region, known)
        return known.graph, known.pieces

    def before_launch(self, region: Region, wait_for_device: Callable[[], object]) -> None:
        # Gloo gives the ranks of a group's first collective only 30 s to arrive.
        if self.policy.ranks not in self._introduced:
            wait_for_device()
            self.exchange(self.policy, "first", None, self._look_up(region).name)
            self._introduced.add(self.policy.ranks)

    def after_launch(self, region: Region, flags: Buffer) -> None:
        known, policy, serial = self._look_up(region), self.policy, self.launched + 1
        self.launched += known.collective_count
        self.watchdog.add(Launched(serial, known.name, policy.ranks, policy.seconds, flags))

    def abandon(self, ops: Sequence[Op]) -> None:
        self.launched += sum(map(is_collective, ops))

    def _recipe(self, region: Region, known: _Known) -> Recipe:
        """The module that this rank proposes."""
        graph, recipe, terms = known.graph, known.recipe, self._terms.get(known.sequence)
        if (
            recipe is not None
            and terms is known.terms
            and recipe.program.options == options.chosen
            and (recipe.offsets == region.offsets or recipe.accepts(region.offsets))
        ):
            return recipe
        offsets = unpack(region.offsets)
        outputs = list(graph.nodes[0].values) if len(graph.nodes) == 1 else graph.live
        own = _merged(graph, [terms or _Terms([], offsets), _Terms(outputs, offsets)], [offsets])
        known.terms = terms if own == terms else own
        self._terms.put(known.sequence, known.terms or own, len(graph.nodes) + 16)
        # The CPU cannot reduce in place, so a donation would only add a copy.
        donates = len(graph.nodes) > 1 or not client.planning_backend().is_host
        donors = _overwritten(graph) if donates else ()
        program = analyze(graph.nodes, own.outputs, donors, own.offsets)
        known.recipe = Recipe(region, graph, replace(program, options=options.chosen))
        return known.recipe

    def _shake_hands(self, region: Region, known: _Known) -> str | None:
        """Bring the ranks to one module, or return how they differ."""
        policy, key = self.policy, self._recipe(region, known).key
        if key in self._agreed and policy.remembers:
            return None
        is_lone, task = len(known.graph.nodes) == 1, f"the handshake before {known.name}"
        work = [known.sequence, fingerprint(options.chosen)]
        note = [work, str(key), is_lone, known.description]
        notes = self.exchange(policy, "handshake", note, task)
        if any(each[0] != work for each in notes):
            difference = self._difference(notes)
            if all(each[2] for each in notes):
                raise DistBackendError(f"tpu_dist: the ranks' collectives differ: {difference}.")
            return difference
        if any(each[1] != note[1] for each in notes):
            needs = self.exchange(policy, "terms", [known.terms, unpack(region.offsets)], task)
            terms = [_Terms(*each) for each, _ in needs]
            merged = _merged(known.graph, terms, [offsets for _, offsets in needs])
            self._terms.put(known.sequence, merged, len(known.graph.nodes) + 16)
        # An offset into an input could later move on one rank alone.
        if policy.remembers and not is_lone and not known.slices_inputs:
            self._agreed.add(self._recipe(region, known).key)
        return None

    def _difference(self, notes: list[Any]) -> str:
        sides: dict[tuple[str, str], list[int]] = {}
        for rank, (work, _, _, description) in zip(self.policy.ranks, notes, strict=True):
            sides.setdefault((str(work), description), []).append(rank)
        parts = [f"{self.link.named(ranks)} had {text}" for (_, text), ranks in sides.items()]
        looks_alike = len({text for _, text in sides}) == 1
        return "; ".join(parts) + ", but with other ops, shapes or options" * looks_alike
