"""All that other packages may ask of the runtime, whose table, queue and lock are private."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import are_deterministic_algorithms_enabled as _is_deterministic

from deferfuse import spans
from deferfuse.backends.hollow import HollowBuffer
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import DeviceError
from deferfuse.backends.pjrt.compiler import DETERMINISTIC
from deferfuse.compat.untraced import untrace_members
from deferfuse.counters import counters
from deferfuse.graph.cuts import Reason
from deferfuse.graph.region import Region, words_of
from deferfuse.runtime import launch_spans, options, progress, rollback
from deferfuse.runtime.journal import journal
from deferfuse.runtime.pending_errors import Fault
from deferfuse.runtime.pool import Pool
from deferfuse.runtime.progress import Mark
from deferfuse.runtime.queue import LaunchQueue, Observer
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.values import ValueTable

# A tape's `cut`. It appends the pending region, if any, and numbers its values from the last.
TakeRegion = Callable[[type[Region], list[Region], int], bool]


class MemoryFigures(NamedTuple):
    used: int
    peak: int
    allocated: int
    freed: int
    values: int


class Runtime:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._values = ValueTable()
        self._pool = Pool()
        self._queue = LaunchQueue(self._values, self._pool, self._on_compiled)

    def start(self) -> None:
        self._pool.configure()

    def uninterrupted(self) -> contextlib.AbstractContextManager[Any]:
        """A scope in which no other thread cuts, launches or frees a value."""
        return self._lock

    @contextlib.contextmanager
    def uninterrupted_if_idle(self, seconds: float = 0) -> Iterator[bool]:
        """Another thread may keep the runtime for as long as its read takes."""
        held = self._lock.acquire(timeout=seconds)
        try:
            yield held
        finally:
            if held:
                self._lock.release()

    # Regions. Only a CutPolicy submits them.

    def submit(self, take: TakeRegion, reason: Reason, wait: bool) -> None:
        """Queue a tape's region and launch it. Without `wait`, the host may outrun a compile."""
        with self._lock:
            if options.chosen or _is_deterministic():
                self._follow_determinism()
            if take(Region, self._queue.regions, first := next(self._values.ids)):
                counters.materializations[reason.label] += 1
                if spans.enabled:
                    launch_spans.reasons[first] = reason
                # Finding the user's line for each op would cost as much as its launch.
                if reason is not Reason.DEBUG:
                    journal.note_cut(reason)
            # An observer must find the program as it was at the cut.
            self._queue.advance(wait or bool(self._pool.forbidden or self._queue.observer))

    def submit_op(self, take: TakeRegion) -> None:
        """`submit` for Strict mode."""
        with self._lock:
            if options.chosen or _is_deterministic():
                self._follow_determinism()
            if not take(Region, self._queue.regions, first := next(self._values.ids)):
                return self._queue.advance()
            counters.materializations["strict"] += 1
            if spans.enabled:
                launch_spans.reasons[first] = Reason.STRICT
            self._queue.advance_by_one_op()
            errors = self._values.errors
            # A skipped update ends the step, or `x.sub_(bad).mul_(2)` would be half applied.
            if errors.kept and max(errors.kept) >= first and (fault := errors.report()) is not None:
                raise fault.at_call()
            return None

    def submit_and_check(self, take: TakeRegion, reason: Reason) -> None:
        """`submit` for Debug mode, which waits for the region and raises what has gone wrong."""
        with self._lock:
            self.submit(take, reason, wait=True)
            self.synchronize()
            if (fault := self._values.errors.report()) is not None:
                raise fault.at_call()

    def finish_or_roll_back(self, region: Region) -> Fault | None:
        """Wait for a block's region. If an op failed, undo what depends on it, and say why."""
        with self._lock:
            self.synchronize()
            self._values.errors.skips = False
            try:
                return rollback.roll_back(region, self._queue, self._values)
            finally:
                self._values.errors.skips = True

    def _on_compiled(self, future: object) -> None:
        """Start the device without waiting for the host's next cut."""
        if self._pool.owns_this_thread():
            with self.uninterrupted_if_idle() as held:
                if held:
                    self._queue.advance(wait=False)

    def queued_words(self) -> set[int]:
        """Among them are the ids of the plans in the queue. It waits for no other thread."""
        regions, splits = self._queue.regions.copy(), list(self._queue.splits.values())
        words = {word for region in regions for word in words_of(region.fingerprint)}
        pieces = [piece for split in splits for piece in split.pieces.copy()]
        return words.union(node.plan.id for piece in pieces for node in piece.nodes)

    def flush(self) -> None:
        """Launch all that is queued."""
        with self._lock:
            self._queue.advance()

    def try_to_flush(self) -> bool:
        """Launch as much of the queue as needs no wait, and say whether that was all."""
        with self.uninterrupted_if_idle() as held:
            return held and progress.try_to_launch_all(self._queue)

    def synchronize(self) -> None:
        """Wait until the device has done all that is queued."""
        with self._lock:
            self._queue.advance()
            self._queue.wait_for_device()

    def raise_unreported(self) -> None:
        """Raise the first fault of the launches so far that no read has raised."""
        with self._lock:
            if (fault := self._values.errors.report()) is not None:
                raise fault.at_read()

    def catch_up(self) -> None:
        """Wait for the compiles under way, and launch what they allow. Errors wait for a read."""
        with self._lock:
            for job in self._pool.jobs():
                job.wait()
            # Each piece of a region is compiled only when it is reached.
            waited = None
            while self._queue.waiting and self._queue.waiting != waited:
                waited = dict(self._queue.waiting)
                for job in waited.values():
                    job.wait()
                self._queue.advance(wait=False)

    def publish_compiles(self) -> None:
        """Before exit: let the compiles under way reach the shared tiers."""
        self._pool.flush()

    def stop(self) -> None:
        """XLA's threads must not be running a program while the interpreter frees its buffers."""
        with self.uninterrupted_if_idle(seconds=5) as held, contextlib.suppress(Exception):
            if held:
                self._queue.wait_for_device()

    # Values

    def upload(self, array: np.ndarray, blocks: bool = True) -> int:
        """Return the id of a new value that holds a copy of `array`."""
        try:
            buffer = buffers.upload(array, blocks)
        except DeviceError as error:
            raise Fault.of(error).at_call() from None
        with self._lock:
            self._values.store(identity := next(self._values.ids), buffer)
            self._values.refitter.note_upload(identity, array)
        return identity

    def failed_value(self, fault: Fault) -> int:
        """Return the id of a new value that raises when it is used."""
        with self._lock:
            self._values.errors.failed[identity := next(self._values.ids)] = fault
        return identity

    def read(self, identity: int) -> np.ndarray:
        """Wait for a value that is not pending. The result may be a view of the device's memory."""
        with self._lock:
            if self._queue.regions:
                self._queue.advance()
            try:
                return self._values.read(identity)
            except DeviceError as error:
                self._queue.wait_for_device()
                self._values.errors.report()
                raise Fault.of(error).at_read() from None

    def is_ready(self, identity: int) -> bool:
        """Whether reading the value would wait for nothing."""
        buffer = self._values.buffers.get(identity)
        return buffer is not None and buffers.is_ready(buffer) and not self._queue.regions

    def was_kept(self, identity: int) -> bool:
        """Whether a value has its true data, although nothing is computed."""
        buffer = self._values.buffers.get(identity)
        return isinstance(buffer, HollowBuffer) and buffer.data is not None

    def prefetch(self, identity: int) -> None:
        if (buffer := self._values.buffers.get(identity)) is not None:
            buffers.prefetch(buffer)

    def release(self, take: Callable[[], Collection[int]]) -> None:
        """Free the values that a tape has let go of, unless a queued region may still read them."""
        with self._lock:
            if not self._queue.regions:
                self._values.release(take())

    def failed_values(self) -> Collection[int]:
        """Those that are known to have failed, without waiting."""
        return self._values.errors.failed.keys()

    def may_have_faults(self) -> bool:
        errors = self._values.errors
        return bool(errors.suspects or errors.failed or errors.kept)

    def fault_among(self, ids: Collection[int]) -> Fault | None:
        """Why one of these failed or missed an update, if any did. Nothing may be queued."""
        with self._lock:
            errors = self._values.errors
            errors.settle()
            kept = (errors.affected[each] for each in ids if each in errors.kept)
            return next(filter(None, chain(map(errors.failed.get, ids), kept)), None)

    def note_affected(self, ids: Collection[int], fault: Fault) -> None:
        """These missed an update because of the fault, so reading one of them reports it."""
        with self._lock:
            self._values.errors.unreported[fault] = None
            self._values.errors.affected.update(dict.fromkeys(ids, fault))

    def take_escaped_fault(self, wait: bool = False) -> Fault | None:
        """The fault of a value that a collective took to other ranks. It is given out once."""
        errors = self._values.errors
        if wait:
            with self._lock:
                errors.settle()
        fault, errors.escaped = errors.escaped, None
        return fault

    def memory(self, reset_peak: bool = False, reset_totals: bool = False) -> MemoryFigures:
        with self._lock:
            meter = self._values.meter
            meter.recount(self._values.buffers)
            if reset_peak:
                meter.peak = meter.used
            if reset_totals:
                meter.allocated, meter.used_at_reset = 0, meter.used
            freed = max(0, meter.used_at_reset + meter.allocated - meter.used)
            return MemoryFigures(meter.used, meter.peak, meter.allocated, freed, len(meter.sizes))

    def bytes_held(self, ignored: Collection[int]) -> int:
        """What the values other than these take, by the running count."""
        meter = self._values.meter
        return meter.used - sum(meter.sizes.get(identity, 0) for identity in ignored)

    # Events. `cut` ends the region that holds the mark, and takes whether to wait.

    def _launch_through(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        if mark.region < 0:
            cut(True)
        elif progress.is_queued(self._queue, mark):
            self._queue.advance()

    def start_timing(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        """A time can be taken only between launches, so this ends the region."""
        with self._lock:
            self._launch_through(mark, cut)
            mark.timed = True
            progress.look(self._queue, mark)

    def has_reached(self, mark: Mark, cut: Callable[[bool], None]) -> bool:
        """Start what comes before the mark, and say whether it is done, without waiting."""
        queue = self._queue
        with self.uninterrupted_if_idle() as held:
            if held and mark.reached < 0:
                if mark.region < 0 and self.try_to_flush() and progress.has_room(queue):
                    cut(False)
                if mark.region >= 0 and progress.is_queued(queue, mark):
                    self.try_to_flush()
                if mark.region >= 0 and not progress.is_queued(queue, mark):
                    progress.look(queue, mark)
        return mark.reached >= 0

    def wait_for(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        """Wait for what comes before the mark, and for nothing later."""
        if mark.reached < 0:
            with self._lock:
                self._launch_through(mark, cut)
                busy = progress.unfinished(self._queue, mark)
            buffers.wait_for(busy)
            progress.reach(mark)

    # Settings

    def choose_options(self, chosen: options.ChosenOptions) -> None:
        """Compile with these from the next cut on. What is queued keeps the old ones."""
        with self._lock:
            self._queue.look_ahead()
            if self._queue.splits:
                self.catch_up()
            options.chosen = chosen

    def _follow_determinism(self) -> None:
        """PyTorch tells nobody when its setting changes."""
        wanted = _is_deterministic() and bool(client.planning_backend().deterministic_options)
        if wanted != (DETERMINISTIC in options.chosen):
            self.choose_options(tuple(sorted({*options.chosen} ^ {DETERMINISTIC})))

    @contextlib.contextmanager
    def forbidding_compiles(self) -> Iterator[None]:
        self.catch_up()
        self._pool.forbidden.append(None)
        try:
            yield
        finally:
            self._pool.forbidden.pop()

    def change_device(self, device: Any) -> None:
        """Move every value to another client's device, and forget what was loaded on the old."""
        with self._lock:
            self.synchronize()
            self._pool.forget()
            self._values.move_to(device)
            self._queue.recipes = RecipeCache()

    def observe(self, observer: Observer | None) -> None:
        """Show each region, perhaps more than once, when all before it have been launched."""
        self._queue.observer = observer

    def held_up(self) -> list[Recipe]:
        """The recipes of the regions that a failure keeps in the queue."""
        with self._lock:
            self.catch_up()
            return [*map(self._queue.recipes.find, self._queue.regions)]


untrace_members(Runtime)
runtime = Runtime()
