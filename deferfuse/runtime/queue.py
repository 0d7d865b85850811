"""The one ordered queue of regions. One leaves it only after its launch, so that no error or
Ctrl-C can lose it."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

from deferfuse import spans
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError, wait_for
from deferfuse.counters import counters
from deferfuse.errors import CompileError, RecompileError
from deferfuse.graph.region import FIRST_INPUT, FLAGS, Graph, Region
from deferfuse.runtime import building, options, pieces
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.launch_spans import launch_span
from deferfuse.runtime.meter import NOTHING, Footprint
from deferfuse.runtime.pending_errors import FailedInput, Fault
from deferfuse.runtime.pieces import Piece
from deferfuse.runtime.pool import Job, Pool
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.values import ValueTable
from deferfuse.shapes.policy import size_policy

# The host may run this far ahead: of the compiler, and of the device in launches of many ops.
_MOST_QUEUED = 8
MOST_IN_FLIGHT = 2
LAUNCH_ERRORS = (CompileError, DeviceError, FailedInput, MemoryError)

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
        self.waiting: dict[int, Job] = {}  # by the region's first id
        self._values, self._pool, self._on_compiled = values, pool, on_compiled
        self._reported = 0  # the last region whose failure was raised
        self._synchronized = 0
        self._is_in_collective = False

    def advance(self, wait: bool = True) -> None:
        """Launch the regions, in order. Without `wait`, stop at one that is still compiling."""
        regions = self.regions
        # The other ranks may be waiting for a collective, and so for all that comes before it.
        wait = wait or any(region.collective is not None for region in regions)
        while regions:
            region = regions[0]
            if region.collective is not None:
                self._launch_collective(region)
                continue
            try:
                if not self.run(region, wait or len(regions) > _MOST_QUEUED):
                    for later in regions[1:]:
                        self.request(later)
                    return
            except LAUNCH_ERRORS as error:
                if not wait and len(regions) <= _MOST_QUEUED:
                    return
                self._recover(region, error)
            # A finalizer that used the device in the meantime has done this already.
            if regions and regions[0] is region:
                del regions[0]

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
            or (errors.failed or errors.unsettled or values.true_shapes)
            or (self.observer or spans.enabled)
            or (compiled := self._pool.tier1.get(recipe.key)) is None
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

    def run(self, region: Region, wait: bool = True) -> bool:
        """Launch one region, unless that means waiting for the compiler."""
        if region.loans:
            self._values.borrow(region)
        job = self.waiting.get(region.first)
        with spans.span("cache_lookup"):
            recipe = self.recipes.find(region) if job is None else job.recipe
        if self.observer is not None:
            self.observer(region, recipe)
        if job is None and (compiled := self._pool.tier1.get(recipe.key)) is not None:
            counters.tier1_hits += 1
            self._launch(region, recipe, compiled)
            return True
        job = self.request(region, recipe)
        if not wait and not job.succeeded():
            return False
        job.wait()
        self.waiting.pop(region.first, None)
        try:
            compiled = self._pool.finish(job)
        except Exception as error:
            if isinstance(error, RecompileError) or recipe.padding is None:
                raise
            recipe.padding.model.refuse(recipe.padding, error)
            return self.run(region, wait)
        self._launch(region, recipe, compiled)
        return True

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
        pieces.run_pieces(self._values, region, graph, parts, run)

    def request(self, region: Region, recipe: Recipe | None = None) -> Job:
        """Start on the region's executable, if nothing has."""
        job = self.waiting.get(region.first)
        if job is None:
            job = self._pool.request(recipe or self.recipes.find(region))
            self.waiting[region.first] = job
            if not job.future.done():
                job.future.add_done_callback(self._on_compiled)
            while size_policy.foreseen:
                padding = size_policy.foreseen.pop()
                self._pool.prepare(Recipe(padding.region, padding.graph, padding))
        return job

    def _launch(self, region: Region, recipe: Recipe, compiled: Compiled | None) -> Buffer | None:
        values, first = self._values, region.first
        table, errors = values.buffers, values.errors
        for identity in region.dropped:
            table.pop(identity, None)
        # The results are there already if Ctrl-C came just after the launch.
        if compiled is not None and first + recipe.places[0] not in table:
            arguments = values.arguments(region, recipe)
            if (padding := recipe.padding) is not None:
                shapes = padding.true_shapes.items()
                values.true_shapes.update((first + place, shape) for place, shape in shapes)
                size_policy.note_launch(region, padding, may_compile=not self._pool.forbidden)
            with launch_span(region, recipe):
                compiled.executable.launch(arguments, map(first.__add__, recipe.places), table)
            counters.launches += 1
        if compiled is not None and recipe.footprint is NOTHING:
            results = {place: table[first + place] for place in recipe.places}
            transient = (*recipe.unwanted, FLAGS)
            recipe.footprint = Footprint.measure(compiled.executable, results, transient)
        values.meter.launched(region, recipe.footprint)
        flags = table.get(first + FLAGS) if recipe.has_flags else None
        checks = () if compiled is None else compiled.checks
        if checks or errors.unsettled or errors.failed:
            errors.follow(region, recipe, checks, flags)
        if recipe.has_flags or recipe.eliminated:
            self._finish_fused(region, recipe, flags)
        if values.true_shapes:
            values.forget_padding((*region.dropped, *region.consumed))
        for identity in region.consumed:
            table.pop(identity, None)
        return flags

    def _finish_fused(self, region: Region, recipe: Recipe, flags: Buffer | None) -> None:
        if flags is not None and len(recipe.program.nodes) > 1:
            self.in_flight.append((region.first, flags))
            while len(self.in_flight) > MOST_IN_FLIGHT:
                oldest, its_flags = self.in_flight.popleft()
                wait_for([its_flags])
                self.passed = max(self.passed, oldest + 1)
        counters.eliminated_ops += recipe.eliminated
        for place in (*recipe.unwanted, FLAGS):
            self._values.buffers.pop(region.first + place, None)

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
        values.errors.settle()
        for identity, value in enumerate(graph.live, region.first):
            read = None if others else node.plan.replaces[value]
            old = 0 if read is None else region.inputs[FIRST_INPUT - node.operands[read]]
            if values.is_intact(old):
                values.rename(old, identity)
            elif identity not in values.buffers:
                values.errors.failed[identity] = fault

    def _recover(self, region: Region, error: Exception) -> None:
        """Raise a region's failure once. The next time, lose only what depends on the bad op."""
        if not self.regions or self.regions[0] is not region:
            return
        if not isinstance(error, FailedInput):
            is_new, self._reported = self._reported != region.first, region.first
            if is_new or not building.compiler_works():
                raise Fault.of(error).at_call() from error.__cause__
        self.run_op_by_op(region)

    def run_op_by_op(self, region: Region) -> None:
        recipe = self.recipes.find(region)
        self._values.errors.settle()
        parts = pieces.split(([node] for node in recipe.program.nodes), recipe.graph.live, ())
        self.run_in_pieces(region, recipe.graph, parts, self._attempt)
        self._values.release(region.consumed)

    def _attempt(self, piece: Piece, region: Region) -> None:
        errors, [node] = self._values.errors, piece.nodes
        results = range(region.first, region.first + len(piece.outputs))
        inherited = next(filter(None, map(errors.failed.get, region.inputs)), None)
        try:
            self.run(region)
            errors.settle()
        except LAUNCH_ERRORS as error:
            fault = Fault.of(error)
            if isinstance(error, DeviceError | MemoryError):
                place = f"{node.plan.name} at {node.plan.line}"
                fault = Fault(fault.error, f"{place} failed. {fault.message}")
            errors.failed.update(dict.fromkeys(results, fault))
        for identity in errors.failed.keys() & results if inherited is None else ():
            errors.failed[identity] = errors.failed[identity].of_node(node)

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
            wait_for(buffer for _, buffer in self.recent())
        self.in_flight.clear()
        self._synchronized = self.regions[0].first if self.regions else next(self._values.ids)
        self.passed = self._synchronized
        self._values.errors.settle()
