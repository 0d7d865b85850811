"""The one ordered queue of regions. One leaves it only after its launch, so that no error or
Ctrl-C can lose it."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Protocol

from deferfuse import spans
from deferfuse.backends.pjrt import client
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError, is_out_of_memory, wait_for
from deferfuse.counters import counters
from deferfuse.errors import CompileError, RecompileError
from deferfuse.graph.failures import updates_of
from deferfuse.graph.region import FIRST_INPUT, FLAGS, Graph, Region
from deferfuse.liveness.analysis import needed_nodes
from deferfuse.runtime import building, options, pieces
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.floor.places import places
from deferfuse.runtime.floor.restless import recipe_or_split
from deferfuse.runtime.launch_spans import launch_span
from deferfuse.runtime.meter import NOTHING, Footprint
from deferfuse.runtime.padded_launches import PaddingFailed, launch_padded
from deferfuse.runtime.pending_errors import FailedInput, Fault
from deferfuse.runtime.pieces import Piece, Split
from deferfuse.runtime.pool import Job, Pool
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.values import ValueTable
from deferfuse.shapes.policy import size_policy

# The host may run this far ahead: of the compiler, and of the device in launches of many ops.
_MOST_QUEUED = 8
MOST_IN_FLIGHT = 2
# Looking at the free memory costs as much as a small launch.
_LARGE_BYTES = 2**24
LAUNCH_ERRORS = (CompileError, DeviceError, FailedInput, MemoryError)

logger = logging.getLogger("deferfuse")

Observer = Callable[[Region, Recipe], None]


class Collective(Protocol):
    """Launches a region that other ranks must launch too, and that is never tried again."""

    def launch(self, region: Region, queue: "LaunchQueue") -> None:
        """Launch it through `queue`, or else abandon it there and raise."""


class LaunchQueue:
    """The caller holds the runtime's lock."""

    def __init__(self, values: ValueTable, pool: Pool, on_compiled: Callable[..., None]) -> None:
        self.regions: list[Region] = []
        self.recipes = RecipeCache()
        self.observer: Observer | None = None
        self.in_flight: deque[tuple[int, Buffer]] = deque()  # flags, by the region's first id
        self.passed = 0  # the device is known to be done with every region before this id
        self.waiting: dict[int, Job] = {}  # by the first id of a region or a piece
        self.splits: dict[int, Split] = {}  # the regions that run in pieces, by their first ids
        self._values, self._pool, self._on_compiled = values, pool, on_compiled
        self._reported = 0  # the last region whose failure was raised
        self._promised = 0  # the bytes of large launches that may not have taken them yet
        self._synchronized = 0
        self._is_in_collective = self._has_warned = False

    def advance(self, wait: bool = True) -> None:
        """Launch the regions, in order. Without `wait`, stop at one that is still compiling."""
        regions, errors, fault = self.regions, self._values.errors, None
        # The other ranks may be waiting for a collective, and so for all that comes before it.
        wait = wait or any(region.collective is not None for region in regions)
        while regions:
            region = regions[0]
            errors.skips = not region.replaced
            if region.collective is not None:
                self._launch_collective(region)
                continue
            try:
                if not self._run_queued(region, wait or len(regions) > _MOST_QUEUED):
                    self.look_ahead()
                    return
            except LAUNCH_ERRORS as error:
                if not wait and len(regions) <= _MOST_QUEUED:
                    return
                fault = self._recover(region, error) or fault
            # A finalizer that used the device in the meantime has done this already.
            if regions and regions[0] is region:
                del regions[0]
        errors.skips = True
        if fault is not None:
            errors.report()
            raise fault.at_call()

    def advance_by_one_op(self) -> None:
        """`advance` for Strict mode, where the general path costs as much as the launch."""
        regions, values = self.regions, self._values
        region, table, errors = regions[-1], values.buffers, values.errors
        recipe = self.recipes.recipes.get((region.fingerprint, options.chosen))
        if (
            recipe is None
            or not recipe.is_plain
            or recipe.offsets != region.offsets
            or recipe.footprint is NOTHING
            or len(regions) > 1
            or (errors.failed or errors.unsettled or errors.affected or values.true_shapes)
            or (self.observer or spans.enabled)
            or (compiled := self._pool.tier1.get(recipe.key)) is None
            or compiled.executable.needs >= _LARGE_BYTES
        ):
            return self.advance()
        for identity in region.dropped:
            table.pop(identity, None)
        arguments = [*map(table.__getitem__, region.inputs)]
        if recipe.has_vectors:
            arguments += recipe.vectors(region)
        try:
            compiled.executable.launch(arguments, count(region.first), table)
        except DeviceError:
            return self.advance()
        counters.launches += 1
        counters.tier1_hits += 1
        values.meter.launched(region, recipe.footprint)
        for identity in region.consumed:
            table.pop(identity, None)
        if regions and regions[0] is region:
            del regions[0]
        return None

    def _decide(self, region: Region) -> Recipe | Split:
        """How a queued region runs. It is decided by counts, and so once, in the queue's order."""
        if (split := self.splits.get(region.first)) is not None:
            return split
        if (job := self.waiting.get(region.first)) is not None:
            return job.recipe
        with spans.span("cache_lookup"):
            chosen = recipe_or_split(region, self.recipes, self._pool, self._values)
        if isinstance(chosen, Split):
            self.splits[region.first] = chosen
        return chosen

    def look_ahead(self) -> None:
        """Start on the queued regions' executables. Pieces are chosen only as they are reached."""
        for region in self.regions:
            if isinstance(chosen := self._decide(region), Split):
                return
            self._request(region, chosen)

    def is_compiling(self) -> bool:
        """Whether the first region must wait for the compiler."""
        region = self.regions[0]
        if isinstance(chosen := self._decide(region), Split):
            job = self.waiting.get(chosen.head()[1].first) if chosen.pieces else None
            return job is not None and not job.future.done()
        return not self._request(region, chosen).future.done()

    def _run_queued(self, region: Region, wait: bool) -> bool:
        if region.loans:
            self._values.borrow(region)
        if not isinstance(split := self._decide(region), Split):
            errors = self._values.errors
            if not (split.updates and errors.skips and errors.has_failed(region.inputs)):
                return self._run(region, split, wait)
            whole = pieces.split([split.graph.nodes], split.graph.live, split.graph.consumed)
            split = self.splits[region.first] = Split(self._values, region, split.graph, whole)
            self.waiting.pop(region.first, None)
        while split.pieces:
            if self._skips_updates(split):
                continue
            recipe = split.recipe_of_head(self.recipes)
            # A block is rolled back to the op at fault.
            with split.tracing_faults() if region.replaced else contextlib.nullcontext():
                if not self._run(split.head()[1], recipe, wait, split):
                    return False
            split.pieces.popleft()
        self._finish(split)
        return True

    def _skips_updates(self, split: Split) -> bool:
        """Before a piece that updates in place: leave out what depends on a failed value."""
        piece, region = split.head()
        if not any(True for node in piece.nodes for _ in updates_of(node)):
            return False
        if skipped := split.skip_failed_updates():
            self.waiting.pop(region.first, None)
        return skipped

    def _finish(self, split: Split) -> None:
        split.finish()
        split.release()
        self._values.release(split.whole.consumed)
        if split.flags is not None:
            # Later pieces may still be running, so the flags speak only for earlier regions.
            self._limit_in_flight(split.whole.first - 1, split.flags)
        self.splits.pop(split.whole.first, None)

    def run(self, region: Region) -> None:
        """Launch a region whole, out of the queue's order."""
        self._run(region, self.recipes.find(region), wait=True)

    def _run(self, region: Region, recipe: Recipe, wait: bool, split: Split | None = None) -> bool:
        """Launch one region or piece, unless that means waiting for the compiler."""
        if (job := self.waiting.get(region.first)) is not None:
            recipe = job.recipe
        if self.observer is not None:
            self.observer(region, recipe)
        try:
            if job is None and (compiled := self._pool.tier1.get(recipe.key)) is not None:
                counters.tier1_hits += 1
            else:
                job = self._request(region, recipe)
                if not wait and not job.succeeded():
                    return False
                compiled = self._compiled_by(job, region)
            self._launch(region, recipe, compiled, split)
        except PaddingFailed:
            recipe = (
                self.recipes.find(region) if split is None else split.recipe_of_head(self.recipes)
            )
            return self._run(region, recipe, wait, split)
        if recipe.padding is not None:
            # In a restless program, sizes that often come are no sign that they will stay.
            may_compile = not places.are_restless and not self._pool.forbidden
            size_policy.note_launch(region, recipe.padding, may_compile)
        return True

    def _compiled_by(self, job: Job, region: Region) -> Compiled | None:
        job.wait()
        self.waiting.pop(region.first, None)
        try:
            return self._pool.finish(job)
        except Exception as error:
            if isinstance(error, RecompileError) or (padding := job.recipe.padding) is None:
                raise
            padding.model.refuse(padding, error)
            raise PaddingFailed from error

    def run_as(self, region: Region, recipe: Recipe, before: Callable[[], None]) -> Buffer:
        """Compile this very recipe, call `before`, launch, and return the flags."""
        if self.observer is not None:
            self.observer(region, recipe)
        job = self._pool.request(recipe)
        job.wait()
        compiled = self._pool.finish(job)
        before()
        return self._launch(region, recipe, compiled)

    def run_in_pieces(
        self,
        region: Region,
        graph: Graph,
        parts: Sequence[Piece],
        run: Callable[[Piece, Region], None],
    ) -> None:
        split = Split(self._values, region, graph, parts)
        try:
            while split.pieces:
                run(*split.head())
                split.pieces.popleft()
            split.finish()
        finally:
            split.release()

    def _request(self, region: Region, recipe: Recipe) -> Job:
        """Start on the region's executable, if nothing has."""
        job = self.waiting.get(region.first)
        if job is None:
            job = self._pool.request(recipe)
            self.waiting[region.first] = job
            if not job.future.done():
                job.future.add_done_callback(self._on_compiled)
            while size_policy.foreseen:
                padding = size_policy.foreseen.pop()
                self._pool.prepare(Recipe(padding.region, padding.graph, padding))
        return job

    def _launch(
        self, region: Region, recipe: Recipe, compiled: Compiled | None, split: Split | None = None
    ) -> Buffer | None:
        values, first = self._values, region.first
        table, errors = values.buffers, values.errors
        for identity in region.dropped:
            table.pop(identity, None)
        # The results are there already if Ctrl-C came just after the launch.
        if compiled is not None and first + recipe.places[0] not in table:
            if compiled.executable.needs >= _LARGE_BYTES:
                self._make_room(compiled.executable.needs)
            arguments = values.arguments(region, recipe, may_compile=not self._pool.forbidden)
            with launch_span(region, recipe):
                if recipe.padding is None:
                    compiled.executable.launch(arguments, map(first.__add__, recipe.places), table)
                else:
                    launch_padded(values, region, recipe, compiled.executable, arguments)
            counters.launches += 1
        if compiled is not None and recipe.footprint is NOTHING:
            results = {place: table[first + place] for place in recipe.places}
            transient = (*recipe.unwanted, FLAGS)
            recipe.footprint = Footprint.measure(compiled.executable, results, transient)
        values.meter.launched(region, recipe.footprint)
        flags = table.get(first + FLAGS) if recipe.has_flags else None
        checks = () if compiled is None else compiled.checks
        if checks or errors.unsettled or errors.failed or errors.affected:
            errors.follow(region, recipe, checks, flags)
        if recipe.has_flags or recipe.eliminated:
            self._finish_fused(region, recipe, flags, split)
        if values.true_shapes:
            values.forget_padding((*region.dropped, *region.consumed))
        for identity in region.consumed:
            table.pop(identity, None)
        return flags

    def _make_room(self, needs: int) -> None:
        """A launch that fails for want of memory has already taken its donated inputs."""
        if self._promised + needs > client.free_memory():
            self.wait_for_device()
            if needs > client.free_memory():
                client.backend().give_back_memory()
            if needs > (free := client.free_memory()):
                raise MemoryError(
                    f"A launch needs {needs / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free."
                )
        self._promised += needs * client.backend().is_host

    def _wait_for(self, buffers: Iterable[Buffer]) -> None:
        if (error := wait_for(buffers)) is not None:
            self._values.errors.note(Fault.of(error))

    def _finish_fused(
        self, region: Region, recipe: Recipe, flags: Buffer | None, split: Split | None
    ) -> None:
        if flags is not None and len(recipe.program.nodes) > 1:
            if split is None:
                self._limit_in_flight(region.first, flags)
            else:
                split.flags = flags
        counters.eliminated_ops += recipe.eliminated
        for place in (*recipe.unwanted, FLAGS):
            self._values.buffers.pop(region.first + place, None)

    def _limit_in_flight(self, first: int, flags: Buffer) -> None:
        self.in_flight.append((first, flags))
        while len(self.in_flight) > MOST_IN_FLIGHT:
            oldest, its_flags = self.in_flight.popleft()
            self._wait_for([its_flags])
            self.passed = max(self.passed, oldest + 1)

    def _launch_collective(self, region: Region) -> None:
        if self._is_in_collective:
            raise RuntimeError("The tpu device cannot be used while it launches a collective.")
        self._is_in_collective = True
        try:
            collective: Collective = region.collective
            collective.launch(region, self)
        finally:
            del self.regions[0]
            self._values.release((*region.dropped, *region.consumed))
            self._is_in_collective = False

    def abandon(self, region: Region, graph: Graph, fault: Fault) -> None:
        """Fail the region's values. A lone op that never ran leaves its tensors as they were."""
        values, [node, *others] = self._values, graph.nodes
        olds = {} if others else {value: old for value, old, _ in updates_of(node)}
        values.errors.settle()
        for identity, value in enumerate(graph.live, region.first):
            old = region.inputs[FIRST_INPUT - olds[value]] if value in olds else 0
            if values.is_intact(old):
                values.rename(old, identity)
            elif identity not in values.buffers:
                values.errors.failed[identity] = fault

    def _recover(self, region: Region, error: Exception) -> Fault | None:
        """Run a region that failed op by op, to lose only what must be. Return what to raise.

        Memory is tried at once, so that the program finds its state settled when it hears of it.
        Any other failure may pass, and is first raised with the region left in the queue.
        """
        if not self.regions or self.regions[0] is not region:
            return None
        if isinstance(error, FailedInput):
            return self.run_op_by_op(region)
        if is_out_of_memory(error):
            if (fault := self.run_op_by_op(region)) is None and not self._has_warned:
                self._has_warned = True
                logger.warning("deferfuse: a region ran op by op, which is slow. %s", error)
            return fault
        is_new, self._reported = self._reported != region.first, region.first
        if is_new or not building.compiler_works():
            raise Fault.of(error).at_call() from error.__cause__
        if (fault := self.run_op_by_op(region)) is not None:
            self._values.errors.unreported.pop(fault, None)
        return None

    def run_op_by_op(self, region: Region) -> Fault | None:
        """Return the fault of the first op that could not run, apart from a failed operand."""
        if (split := self.splits.get(region.first)) is None:
            self.waiting.pop(region.first, None)
            graph = self.recipes.find(region).graph
            runs = ([node] for node in needed_nodes(graph.nodes, graph.live))
            parts = pieces.split(runs, graph.live, ())
            split = self.splits[region.first] = Split(self._values, region, graph, parts)
        # The observer has seen the region as it should have run.
        observer, self.observer, faults = self.observer, None, []
        try:
            while split.pieces:
                if len(split.pieces[0].nodes) > 1:
                    self.waiting.pop(split.head()[1].first, None)
                    split.break_up()
                if not self._skips_updates(split):
                    faults.append(self._attempt(split))
        finally:
            self.observer = observer
        self._finish(split)
        return next(filter(None, faults), None)

    def _attempt(self, split: Split) -> Fault | None:
        piece, region = split.head()
        try:
            with split.tracing_faults():
                self.run(region)
        except FailedInput as error:
            split.fail_head(error.fault)
        except LAUNCH_ERRORS as error:
            fault, [node] = Fault.of(error), piece.nodes
            if isinstance(error, DeviceError | MemoryError):
                place = f"{node.plan.name} at {node.plan.line}"
                fault = Fault(fault.error, f"{place} failed. {fault.message}")
            self._values.errors.note(fault)
            split.fail_head(fault)
            return fault
        else:
            split.pieces.popleft()
        return None

    def recent(self) -> list[tuple[int, Buffer]]:
        """The buffers that the device may still be filling, by id."""
        recent, table = list(self.in_flight), self._values.buffers
        for identity in reversed(table):
            if identity < self._synchronized:
                break
            recent.append((identity, table[identity]))
        return recent

    def wait_for_device(self) -> None:
        with spans.span("wait"):
            self._wait_for(buffer for _, buffer in self.recent())
        self._promised = 0
        self.in_flight.clear()
        self._synchronized = self.regions[0].first if self.regions else next(self._values.ids)
        self.passed = self._synchronized
        self._values.errors.settle()
