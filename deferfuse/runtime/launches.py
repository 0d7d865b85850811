"""An item of the queue: an op, a region, a piece of one, or a collective."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.graph.region import Graph, Region
from deferfuse.runtime.compiling.building import Compiled
from deferfuse.runtime.compiling.pool import Job
from deferfuse.runtime.faults import Inbox
from deferfuse.runtime.pieces import Division, Op, Piece
from deferfuse.runtime.recipes import Recipe


class Collective(Protocol):
    """Keeps the ranks in step over a region that all of them launch. It is never tried twice."""

    def agree(self, region: Region) -> Recipe | tuple[Graph, list[Piece]]:
        """What all the ranks will run: this recipe, or else these pieces. It may wait for them."""

    def before_launch(self, region: Region, wait_for_device: Callable[[], object]) -> None:
        """The region's executable is ready."""

    def after_launch(self, region: Region, flags: Buffer) -> None: ...

    def abandon(self, ops: Sequence[Op]) -> None:
        """These ops will never be launched."""


class Guess:
    """A launch that no cut has asked for yet."""

    def __init__(self, recipe: Recipe, inputs: list[int], words: bytes) -> None:
        self.recipe, self.inputs, self.words = recipe, inputs, words
        self.compiled: Compiled | None = None
        self.results: dict[int, Buffer] = {}  # in their order, once it has started
        self.is_open = True  # until the next cut

    def is_of(self, launch: "Launch") -> bool:
        """Whether it gives the same executable the same inputs and the same numbers."""
        recipe, region = launch.recipe, launch.region
        if recipe is None or recipe.key != self.recipe.key:
            return False
        if list(recipe.inputs_of(region)) != self.inputs:
            return False
        words = region.numbers + recipe.places_of(region)
        if recipe is self.recipe and words == self.words:
            return True
        pairs = zip(recipe.packed(words), self.recipe.packed(self.words), strict=True)
        return all(own.tobytes() == guessed.tobytes() for own, guessed in pairs)


class Launch:
    """It is *prepared* once it has its executable, and *started* once the device has that."""

    __slots__ = (
        *("__dict__", "region", "inbox", "position", "recipe", "compiled", "is_prepared"),
        *("is_started", "awaits_ranks", "signal", "division"),
    )
    # Most launches never have these, and Strict mode makes one for each op.
    job: Job | None = None
    error: BaseException | None = None  # that preparing it met
    has_stalled = False  # such an error has been raised, and has left it in the queue
    is_shared = False  # its region has a collective, and so other ranks launch it too
    spares: Iterable[tuple[int, np.ndarray]] = ()  # see `Launcher._copy_donated`
    guess: Guess | None = None  # that turned out to be this launch
    piece: Piece | None = None  # a division ends with a launch that has none

    def __init__(
        self,
        region: Region,
        inbox: Inbox,
        recipe: Recipe | None = None,
        compiled: Compiled | None = None,
    ) -> None:
        self.region = region
        self.inbox = inbox
        self.position = region.first  # for a piece, that of the whole region
        self.recipe = recipe
        self.compiled = compiled  # which stays None if there is nothing to run
        self.is_prepared = compiled is not None
        self.is_started = self.awaits_ranks = False
        # If the next launch must wait to see that this one has succeeded: a result to wait for.
        self.signal: Buffer | None = None
        self.division: Division | None = None

    @property
    def is_quick(self) -> bool:
        return self.is_started or self.recipe is None or self.recipe.is_quick

    @property
    def goes_on_after_failure(self) -> bool:
        return self.is_shared or (self.division is not None and self.division.is_recovering)

    def unprepared(self) -> "Launch":
        """The same work, to be given another recipe."""
        launch = Launch(self.region, self.inbox)
        launch.division, launch.piece, launch.position = self.division, self.piece, self.position
        return launch


def launch_of(division: Division, piece: Piece, inbox: Inbox) -> Launch:
    whole, launch = division.region, Launch(division.region_of(piece), inbox)
    launch.division, launch.piece, launch.position = division, piece, whole.first
    if whole.collective is not None:
        launch.is_shared = True
        launch.awaits_ranks = any(op.plan.has_effect for op in piece.ops)
        launch.region.collective = whole.collective if launch.awaits_ranks else None
    return launch


def with_ending(division: Division, launches: list[Launch], inbox: Inbox) -> list[Launch]:
    """The pieces' launches, and one that runs nothing and gives the region's results their ids."""
    whole = division.region
    ending = Launch(whole, inbox)
    ending.division, ending.is_prepared = division, True
    for first in launches[:1]:
        first.region.dropped, first.region.loans = whole.dropped, whole.loans
    return [*launches, ending]


def launches_of(division: Division, pieces: Iterable[Piece], inbox: Inbox) -> list[Launch]:
    return with_ending(division, [launch_of(division, each, inbox) for each in pieces], inbox)
