"""An item of the queue: an op, a region, a piece of one, or a collective."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.graph.region import Graph, Region
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.faults import Inbox
from deferfuse.runtime.pieces import Division, Op, Piece
from deferfuse.runtime.pool import Job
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


class Launch:
    """It is *prepared* once it has its executable, and *started* once the device has that.

    What a launch lacks stays an attribute of the class, which makes one cheap for Strict mode.
    """

    recipe: Recipe | None = None
    job: Job | None = None
    compiled: Compiled | None = None  # which stays None if there is nothing to run
    is_prepared = is_started = False
    is_shared = False  # its region has a collective, and so other ranks launch it too
    awaits_ranks = False  # to agree on its module
    error: BaseException | None = None  # that preparing it met
    has_stalled = False  # such an error has been raised, and has left it in the queue
    # If the next launch must wait to see that this one has succeeded: a result to wait for.
    signal: Buffer | None = None
    spares: Iterable[tuple[int, np.ndarray]] = ()  # see `Launcher._copy_donated`
    division: Division | None = None
    piece: Piece | None = None  # a division ends with a launch that has none

    def __init__(self, region: Region, inbox: Inbox) -> None:
        self.region, self.inbox = region, inbox
        self.position = region.first  # for a piece, that of the whole region

    @property
    def goes_on_after_failure(self) -> bool:
        return self.is_shared or (self.division is not None and self.division.is_recovering)

    def unprepared(self) -> "Launch":
        """The same work, to be given another recipe."""
        launch = Launch(self.region, self.inbox)
        launch.division, launch.piece, launch.position = self.division, self.piece, self.position
        return launch


def launch_of(division: Division, piece: Piece | None, inbox: Inbox) -> Launch:
    """Without a piece: the launch that ends the division, and runs nothing."""
    whole = division.region
    launch = Launch(whole if piece is None else division.region_of(piece), inbox)
    launch.division, launch.piece, launch.position = division, piece, whole.first
    launch.is_prepared, launch.is_shared = piece is None, whole.collective is not None
    if piece is not None and whole.collective and any(op.plan.has_effect for op in piece.ops):
        launch.region = launch.region._replace(collective=whole.collective)
        launch.awaits_ranks = True
    return launch


def launches_of(division: Division, pieces: Iterable[Piece], inbox: Inbox) -> list[Launch]:
    return [launch_of(division, piece, inbox) for piece in (*pieces, None)]
