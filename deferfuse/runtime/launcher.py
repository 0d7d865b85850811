"""The table of values, and the one ordered queue of regions that make them.

A value is *pending* while its op is on a tape, *scheduled* while its region is in the queue,
*ready* once it has a buffer, which the device may still be filling, and *failed* if the ledger
says so. A region leaves the queue only after its launch, so no error or Ctrl-C can lose it.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError
from deferfuse.counters import counters
from deferfuse.errors import CompileError, RecompileError
from deferfuse.graph.region import Region
from deferfuse.runtime import building, options
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.journal import journal
from deferfuse.runtime.meter import NOTHING, Footprint, Meter
from deferfuse.runtime.pending_errors import Fault, Ledger
from deferfuse.runtime.pool import Job, Pool
from deferfuse.runtime.recipe_cache import RecipeBook
from deferfuse.runtime.recipes import FLAGS, ID_BLOCK, Recipe
from deferfuse.runtime.refitting import PaddedValues
from deferfuse.runtime.salvage import run_op_by_op
from deferfuse.runtime.tape import Tape
from deferfuse.shapes.policy import dynamism
from deferfuse.shapes.size_models import BoundedRecipe

# The host may run this far ahead: of the compiler, and of the device in launches of many ops.
_MOST_QUEUED = 8
MOST_IN_FLIGHT = 2
_NOT_PLAIN: tuple[None, Any] = None, None


class Launcher:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ids = count(ID_BLOCK, ID_BLOCK)
        self.queue: list[Region] = []
        self.buffers: dict[int, Buffer] = {}
        self.padded = PaddedValues()
        self.ledger = Ledger()
        self.book = RecipeBook()
        self.pool = Pool()
        self.meter = Meter()
        self.in_flight: deque[tuple[int, Buffer]] = deque()  # flags, by the region's first id
        self._waiting: dict[int, Job] = {}  # by the region's first id
        self._plain: dict[bytes, tuple[Recipe, Any]] = {}  # recent lone ops, by fingerprint
        self._reported = 0  # the last region whose failure was raised
        self.passed = 0  # the device is known to be done with every region before this id
        self._synchronized = 0
        self._observer: Callable[[Region, Recipe], None] | None = None
        # Set while a collective is pending. It launches and dequeues a region that holds one, and
        # says whether it did: only ranks that agree may launch it, and never twice.
        self.gate: Callable[[Region], bool] | None = None

    def observe(self, observer: Callable[[Region, Recipe], None] | None) -> None:
        """Show each region, perhaps more than once, when all before it have been launched."""
        with self.lock:
            self._observer = observer
            self._plain.clear()

    def materialize(self, tape: Tape, reason: str, wait: bool = True) -> None:
        """Cut the tape's region and launch it. Without `wait`, the host may outrun a compile."""
        with self.lock:
            if tape.cut(Region, self.queue, next(self.ids)):
                counters.materializations[reason] += 1
                # Finding the user's line for each op would cost as much as its launch.
                if reason != "debug":
                    journal.note_cut(reason)
            self.advance(wait or self.pool.forbidden > 0)

    def launch_op(self, tape: Tape) -> None:
        """`materialize` for Strict mode, where the general path costs as much as the launch."""
        with self.lock:
            queue, table = self.queue, self.buffers
            if tape.cut(Region, queue, next(self.ids)):
                counters.materializations["strict"] += 1
                fingerprint, inputs, first, dropped, consumed, _, offsets, _ = region = queue[-1]
                recipe, launch = self._plain.get(fingerprint, _NOT_PLAIN)
                is_clear = len(queue) == 1 and not self.ledger.failed and not self.ledger.unsettled
                if is_clear and not self.padded and recipe and recipe.offsets == offsets:
                    for identity in dropped:
                        table.pop(identity, None)
                    arguments = [*map(table.__getitem__, inputs)]
                    if recipe.has_vectors:
                        arguments += recipe.vectors(region)
                    try:
                        launch(arguments, count(first), table)
                    except DeviceError:
                        return self.advance()
                    counters.launches += 1
                    counters.tier1_hits += 1
                    self.meter.launched(region, recipe.footprint)
                    for identity in consumed:
                        table.pop(identity, None)
                    if queue and queue[0] is region:
                        del queue[0]
                    return None
            return self.advance()

    def advance(self, wait: bool = True) -> None:
        """Launch the queue, in order. The caller holds the lock."""
        queue = self.queue
        while queue:
            region = queue[0]
            if self.gate is not None:
                wait = True
                if self.gate(region):
                    continue
            try:
                if not self.run(region, wait or len(queue) > _MOST_QUEUED):
                    for later in queue[1:]:
                        self._request(later)
                    return
            except RecompileError:
                raise
            except (CompileError, DeviceError, KeyError, MemoryError) as error:
                if not wait and len(queue) <= _MOST_QUEUED:
                    return
                self._recover(region, error)
            # A finalizer that used the device in the meantime has done this already.
            if queue and queue[0] is region:
                del queue[0]

    def catch_up(self) -> None:
        """Wait for the compiles under way, and launch what they allow. Errors wait for a read."""
        with self.lock:
            for job in (*self._waiting.values(), *self.pool.jobs()):
                job.wait()
            if self._waiting:
                self.advance(wait=False)

    def is_compiling(self) -> bool:
        """Whether the head of the queue waits for the compiler. The caller holds the lock."""
        return bool(self.queue) and not self._request(self.queue[0]).future.done()

    def choose_options(self, chosen: options.ChosenOptions) -> None:
        """Compile with these from the next cut on. What is queued keeps the old ones."""
        with self.lock:
            for region in self.queue:
                self._request(region)
            options.chosen = chosen
            self._plain.clear()

    def run(self, region: Region, wait: bool = True) -> bool:
        """Launch one region, unless that means waiting for the compiler."""
        if self._observer is not None:
            waiting = self._waiting.get(region.first)
            self._observer(region, waiting.recipe if waiting else self.book.find(region))
        if not self._waiting:
            recipe = self.book.find(region)
            compiled = self.pool.tier1.get(recipe.key)
            if compiled is not None:
                counters.tier1_hits += 1
                self._launch(region, recipe, compiled)
                if recipe.is_plain and self._observer is None:
                    self._plain[region.fingerprint] = recipe, compiled.executable.launch
                return True
        job = self._request(region)
        if not wait and not job.succeeded():
            return False
        job.wait()
        # Tier 1 may now evict, so it must hear again of what is in use.
        self._plain.clear()
        self._waiting.pop(region.first, None)
        try:
            compiled = self.pool.finish(job)
        except Exception as error:
            if isinstance(error, RecompileError) or not isinstance(job.recipe, BoundedRecipe):
                raise
            job.recipe.model.refuse(job.recipe, error)
            return self.run(region, wait)
        self._launch(region, job.recipe, compiled)
        return True

    def run_as(self, region: Region, recipe: Recipe, before: Callable[[], None]) -> Buffer:
        """For the gate: compile this very recipe, call `before`, launch, and return the flags."""
        if self._observer is not None:
            self._observer(region, recipe)
        compiled = self.pool.tier1.get(recipe.key)
        counters.tier1_hits += compiled is not None
        if compiled is None:
            job = self.pool.request(recipe)
            job.wait()
            self._plain.clear()
            compiled = self.pool.finish(job)
        before()
        return self._launch(region, recipe, compiled)

    def change_device(self, device: Any) -> None:
        """Move every value to another client's device, and forget what was loaded on the old."""
        with self.lock:
            self.synchronize()
            self.pool.forget()
            buffers.use_device(device)
            for identity, buffer in list(self.buffers.items()):
                try:
                    self.buffers[identity] = buffers.upload(buffers.download(buffer))
                except DeviceError as error:
                    self.ledger.failed[identity] = Fault.of(error)
                    del self.buffers[identity]
            self.book = RecipeBook()
            self._plain.clear()

    def _request(self, region: Region) -> Job:
        job = self._waiting.get(region.first)
        if job is None:
            job = self._waiting[region.first] = self.pool.request(self.book.find(region))
            if not job.future.done():
                job.future.add_done_callback(self._on_compiled)
            while dynamism.foreseen:
                self.pool.prepare(dynamism.foreseen.pop())
        return job

    def _on_compiled(self, future: object) -> None:
        """Start the device without waiting for the host's next cut."""
        if self.pool.owns_this_thread() and self.lock.acquire(blocking=False):
            try:
                self.advance(wait=False)
            finally:
                self.lock.release()

    def _launch(self, region: Region, recipe: Recipe, compiled: Compiled | None) -> Buffer | None:
        table, first, ledger = self.buffers, region.first, self.ledger
        for identity in region.dropped:
            table.pop(identity, None)
        # The results are there already if Ctrl-C came just after the launch.
        if compiled is not None and first + recipe.places[0] not in table:
            ids = (
                region.inputs
                if recipe.inputs is None
                else map(region.inputs.__getitem__, recipe.inputs)
            )
            if isinstance(recipe, BoundedRecipe):
                self.padded.refit(region, recipe, table, self.meter)
                self.padded.note_results(region, recipe)
                dynamism.note_launch(region, recipe, may_compile=not self.pool.forbidden)
            elif self.padded and not self.padded.keys().isdisjoint(region.inputs):
                self.padded.refit(region, recipe, table, self.meter)
            arguments = [*map(table.__getitem__, ids)]
            if recipe.has_vectors:
                arguments += recipe.vectors(region)
            compiled.executable.launch(arguments, map(first.__add__, recipe.places), table)
            counters.launches += 1
        if compiled is not None and recipe.footprint is NOTHING:
            results = {place: table[first + place] for place in recipe.places}
            transient = (*recipe.unwanted, FLAGS)
            recipe.footprint = Footprint.measure(compiled.executable, results, transient)
        self.meter.launched(region, recipe.footprint)
        flags = table.get(first + FLAGS) if recipe.has_flags else None
        checks = () if compiled is None else compiled.checks
        if checks or ledger.unsettled or ledger.failed:
            ledger.follow(region, recipe, checks, flags)
        if recipe.has_flags or recipe.eliminated:
            self._finish_fused(region, recipe, flags)
        if self.padded:
            self.padded.forget((*region.dropped, *region.consumed))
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
            self.buffers.pop(region.first + place, None)

    def _recover(self, region: Region, error: Exception) -> None:
        """Raise a region's failure once. The next time, save what does not depend on the bad op."""
        if not self.queue or self.queue[0] is not region:
            return
        # A missing input is a value that an earlier recovery could not make.
        if not isinstance(error, KeyError):
            is_new, self._reported = self._reported != region.first, region.first
            if is_new or not building.compiler_works():
                raise Fault.of(error).at_call() from error.__cause__
        run_op_by_op(self, region, self.book.find(region))

    def upload(self, array: np.ndarray) -> int:
        """Return the id of a new value that holds a copy of `array`."""
        try:
            buffer = buffers.upload(array)
        except DeviceError as error:
            raise Fault.of(error).at_call() from None
        with self.lock:
            identity = next(self.ids)
            self.buffers[identity] = buffer
            self.meter.add(identity, buffer)
        return identity

    def read(self, identity: int) -> np.ndarray:
        """Wait for a value that is not pending. The caller holds the lock."""
        if identity not in self.buffers or self.queue:
            self.advance()
        self.ledger.settle(identity)
        if identity in self.ledger.failed:
            raise self.ledger.failed[identity].at_read()
        try:
            return self.padded.trimmed(identity, buffers.download(self.buffers[identity]))
        except DeviceError as error:
            raise Fault.of(error).at_read() from None

    def collect(self, tape: Tape) -> None:
        """Free the values that the tape has let go of."""
        with self.lock:
            # A queued region may still read them.
            if not self.queue:
                self.release(tape.collect())

    def release(self, ids: Iterable[int]) -> None:
        ids = list(ids)
        for identity in ids:
            self.buffers.pop(identity, None)
        self.meter.release(ids)
        self.padded.forget(ids)
        if ids and (self.ledger.failed or self.ledger.unsettled):
            self.ledger.forget(ids)

    def synchronize(self) -> None:
        """Wait until the device has done all that is queued."""
        with self.lock:
            self.advance()
            self.wait_for_device()

    def recent(self) -> list[tuple[int, Buffer]]:
        """The buffers that the device may still be filling, by id. The caller holds the lock."""
        recent = list(self.in_flight)
        for identity in reversed(self.buffers):
            if identity < self._synchronized:
                break
            recent.append((identity, self.buffers[identity]))
        return recent

    def wait_for_device(self) -> None:
        with self.lock:
            wait_for(buffer for _, buffer in self.recent())
            self.in_flight.clear()
            self._synchronized = self.queue[0].first if self.queue else next(self.ids)
            self.passed = self._synchronized
            self.ledger.settle()


def wait_for(launched: Iterable[Buffer]) -> None:
    for buffer in launched:
        # The error belongs to whoever reads the value.
        with contextlib.suppress(DeviceError):
            buffer.block_until_ready()


launcher = Launcher()
