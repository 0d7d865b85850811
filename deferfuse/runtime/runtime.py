"""All that other packages may ask of the runtime, whose table, queue and locks are private."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from deferfuse import spans
from deferfuse.backends.hollow import HollowBuffer
from deferfuse.backends.pjrt import buffers, client, fills
from deferfuse.backends.pjrt.buffers import DeviceError
from deferfuse.backends.pjrt.compiler import DETERMINISTIC
from deferfuse.compat.torch_internals import is_deterministic
from deferfuse.compat.untraced import untrace_members
from deferfuse.counters import counters
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.cuts import Reason
from deferfuse.graph.region import ID_BLOCK, Region, words_of
from deferfuse.runtime import launch_spans, options, progress
from deferfuse.runtime.ahead.forecast import Forecast
from deferfuse.runtime.compiling.pool import Pool
from deferfuse.runtime.faults import Fault, Inbox
from deferfuse.runtime.journal import journal
from deferfuse.runtime.launcher import Launcher, Observer
from deferfuse.runtime.launches import Launch
from deferfuse.runtime.meter import MemoryFigures
from deferfuse.runtime.progress import Mark
from deferfuse.runtime.queue import MOST_QUEUED, LaunchQueue
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.scheduler import Scheduler
from deferfuse.runtime.values import ValueTable
from deferfuse.shapes import refitting

# A tape's `cut`. It appends the pending region, if any, and numbers its values from the last.
TakeRegion = Callable[[type[Region], list[Region], int], bool]


def _has_run_with_less(launch: Launch) -> bool:
    if launch.compiled is None:
        return launch.is_prepared
    executable = launch.compiled.executable
    has_started = launch.is_started or (launch.guess is not None and launch.guess.results)
    return executable.has_run and bool(has_started or executable.needs <= client.free_memory())


class Runtime:
    def __init__(self) -> None:
        self._values, self._pool = ValueTable(), Pool()
        self._scheduler = Scheduler(self._pool, self._values.ids)
        self._launcher = Launcher(self._values, self._pool)
        self._queue = LaunchQueue(self._values, self._scheduler, self._launcher)
        self._cut: list[Region] = []  # on their way from a tape to the queue
        self._last_cut = 0

    def start(self, on_failure: Callable[[int], None]) -> None:
        self._pool.configure()
        self._launcher.use(client.backend())
        self._queue.on_failure = on_failure

    # Regions. Only a CutPolicy submits them, and raises what arrives in its inbox.

    def submit(
        self,
        take: TakeRegion,
        inbox: Inbox,
        reason: Reason,
        wait: bool = True,
        forecast: Forecast | None = None,
    ) -> bool:
        """Queue a tape's region and launch it. Without `wait`, the host may outrun the launch.

        Returns whether the inbox has an urgent fault.
        """
        queue, regions = self._queue, self._cut
        with self._scheduler.lock:
            if options.chosen or is_deterministic():
                self._follow_determinism()
            first = self._last_cut = next(self._values.ids)
            if take(Region, regions, first):
                counters.materializations[reason.label] += 1
                if reason.has_line:
                    journal.note_cut(reason)
                if spans.enabled:
                    launch_spans.reasons[first] = reason
            while regions:
                launches = self._scheduler.launches_for(region := regions[0], inbox)
                if forecast is not None and launches:
                    forecast.note_cut(launches[0])
                # No Ctrl-C can come between these two, and a finalizer may have done both.
                if regions and regions[0] is region:
                    queue.launches += launches
                    del regions[0]
        # An observer must find the program as it was at the cut.
        if wait or self._pool.forbidden or self._launcher.observer or spans.enabled:
            queue.launch_through(first)
        else:
            queue.launch_without_waiting()
        return inbox.is_urgent

    def launch_ahead(self, forecast: Forecast, unneeded: Callable[[], Collection[int]]) -> int:
        """Start the region that is being recorded, if it can be foreseen. Returns the count of
        values that were freed first."""
        with self._scheduler.lock:
            freed = self._let_go(unneeded)
            if (guess := forecast.guess()) is not None:
                guess.compiled = self._pool.tier1.get(guess.recipe.key)
                self._queue.wake(guess)
        return freed

    def drop_guess(self) -> None:
        """Give back its memory. If it was right, its region is launched at the cut."""
        with self._queue.turn:
            self._queue.launch_what_is_ready()
            self._launcher.drop_guess()
            self._queue.free_unneeded()

    def flush(self) -> None:
        """Launch all that is queued."""
        self._queue.launch_through(math.inf)

    def confirm(self, inbox: Inbox, only_new: bool = False) -> None:
        """Wait until the inbox has what its queued launches put there. With `only_new`, trust
        an executable that has run before, while there is room for it."""
        own = [each for each in self._queue.launches.copy() if each.inbox is inbox]
        if own and not (only_new and all(map(_has_run_with_less, own))):
            self._queue.launch_through(own[-1].position, confirms=True)

    def synchronize(self, inbox: Inbox) -> None:
        """Wait until the device has done all that is queued."""
        self._queue.launch_through(math.inf, confirms=True)
        self._queue.wait_for_device(inbox)

    def catch_up(self) -> None:
        """Wait for the compiles under way, and launch what they allow. Errors wait for a read."""
        for job in self._pool.jobs():
            job.wait()
        with contextlib.suppress(Exception):
            self.flush()

    def queued_words(self) -> set[int]:
        """Among them are the ids of the plans in the queue."""
        regions = [*self._cut, *(each.region for each in self._queue.launches.copy())]
        return {word for region in regions for word in words_of(region.fingerprint)}

    def publish_compiles(self) -> None:
        """Before exit: let the compiles under way reach the shared tiers."""
        self._pool.flush()

    def stop(self) -> None:
        """XLA's threads must not be running a program while the interpreter frees its buffers."""
        if self._queue.close():
            with contextlib.suppress(Exception):
                self._queue.wait_for_device(Inbox())

    # Values

    def upload(self, array: np.ndarray, blocks: bool = True) -> int:
        """Return the id of a new value that holds a copy of `array`."""
        identity = self._new_value(buffers.upload, array, blocks)
        self._values.refitter.note_upload(identity, array)
        return identity

    def fill(self, shape: Sizes, element: np.ndarray) -> int:
        """The same for an array of equal elements, which the host need never hold."""
        return self._new_value(fills.filled, shape, element)

    def _new_value(self, make: Callable[..., buffers.Buffer], *arguments: Any) -> int:
        try:
            buffer = make(*arguments)
        except DeviceError:
            # A guess may hold memory, and so may the inputs of queued launches.
            self.catch_up()
            self.drop_guess()
            try:
                buffer = make(*arguments)
            except DeviceError as error:
                raise Fault.of(error).at_call() from None
        self._values.store(identity := next(self._values.ids), buffer)
        return identity

    def failed_value(self, fault: Fault) -> int:
        """Return the id of a new value that raises when it is used."""
        self._values.fail(identity := next(self._values.ids), fault)
        return identity

    def read(self, identity: int, inbox: Inbox) -> np.ndarray | Fault | None:
        """Wait for a value that is not pending. The result may be a view of the device's memory.

        It is None if another thread has meanwhile updated the tensor, and so used up the value.
        """
        values, region = self._values, identity - identity % ID_BLOCK
        if any(each.position == region for each in self._queue.launches.copy()):
            self._queue.launch_for_read(region)
        # The launch thread may be padding the value just now, or taking its padding off.
        true = values.true_shapes.get(identity)
        if (buffer := values.buffers.get(identity)) is None:
            return values.failed.get(identity)
        true = true or values.true_shapes.get(identity)
        try:
            array = buffers.download(buffer)
        except DeviceError as error:
            if buffer.is_deleted():
                return None
            self.synchronize(inbox)
            return values.failed.get(identity) or Fault.of(error)
        return array if true is None else refitting.trimmed(array, true)

    def is_ready(self, identity: int) -> bool:
        """Whether reading the value would wait for nothing."""
        buffer = self._values.buffers.get(identity)
        return buffer is not None and buffers.is_ready(buffer)

    def layout_of(self, identity: int) -> tuple[list[int], list[list[int]]] | None:
        """The order of the axes from the innermost, and the tiles, if the value has a buffer."""
        buffer = self._values.buffers.get(identity)
        return None if buffer is None else buffers.layout_of(buffer)

    def was_kept(self, identity: int) -> bool:
        """Whether a value has its true data, although nothing is computed."""
        buffer = self._values.buffers.get(identity)
        return isinstance(buffer, HollowBuffer) and buffer.data is not None

    def prefetch(self, identity: int) -> None:
        if (buffer := self._values.buffers.get(identity)) is not None:
            buffers.prefetch(buffer)

    def release(self, take: Callable[[], Collection[int]]) -> None:
        """Free the values that a tape has let go of, once no queued region may read them."""
        queue = self._queue
        with self._scheduler.lock:
            self._let_go(take)
        if (queue.unneeded or queue.launches) and not queue.is_busy:
            with queue.turn:
                queue.retire_finished()
                queue.free_unneeded()

    def _let_go(self, take: Callable[[], Collection[int]]) -> int:
        if ids := () if self._cut else take():
            self._queue.unneeded.append((self._last_cut, ids))
        return len(ids)

    def failed_values(self) -> Collection[int]:
        """Those that are known to have failed, without waiting."""
        return self._values.failed.keys()

    def memory(self, reset_peak: bool = False, reset_totals: bool = False) -> MemoryFigures:
        with self._queue.turn:
            self._queue.launch_what_is_ready()
            self._queue.free_unneeded()
            return self._values.meter.figures(self._values.buffers, reset_peak, reset_totals)

    def bytes_held(self, ignored: Collection[int]) -> int:
        """What the values other than these take, by the running count."""
        meter = self._values.meter
        return meter.used - sum(meter.sizes.get(identity, 0) for identity in ignored)

    # Events. `cut` ends the region that holds the mark, and takes whether to wait.

    def _launch_through(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        if mark.region < 0:
            cut(True)
        self._queue.launch_through(mark.region)

    def start_timing(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        """A time can be taken only between launches, so this ends the region."""
        self._launch_through(mark, cut)
        mark.timed = True
        with self._queue.turn:
            progress.look(self._launcher, mark)

    def has_reached(self, mark: Mark, cut: Callable[[bool], None]) -> bool:
        """Start what comes before the mark, and say whether it is done, without waiting."""
        queue = self._queue
        if mark.reached < 0:
            if mark.region < 0 and len(queue.launches) < MOST_QUEUED:
                cut(False)
            queue.poll()
            with queue.turn:
                if mark.region >= 0 and queue.has_started(mark.region):
                    progress.look(self._launcher, mark)
        return mark.reached >= 0

    def wait_for(self, mark: Mark, cut: Callable[[bool], None]) -> None:
        """Wait for what comes before the mark, and for nothing later."""
        if mark.reached < 0:
            self._launch_through(mark, cut)
            with self._queue.turn:
                busy = progress.unfinished(self._launcher, mark)
            buffers.wait_for(busy)
            progress.reach(mark)

    # Settings

    def choose_options(self, chosen: options.ChosenOptions) -> None:
        """Compile with these from the next cut on. What is queued keeps the old ones."""
        with self._scheduler.lock:
            options.chosen = chosen

    def _follow_determinism(self) -> None:
        """PyTorch tells nobody when its setting changes."""
        wanted = is_deterministic() and bool(client.planning_backend().deterministic_options)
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

    def change_device(self, device: Any, inbox: Inbox) -> None:
        """Move every value to another client's device, and forget what was loaded on the old."""
        self.synchronize(inbox)
        self.catch_up()
        with self._scheduler.lock, self._queue.turn:
            self._launcher.drop_guess()
            self._pool.forget()
            self._values.move_to(device)
            self._scheduler.recipes = RecipeCache()

    def observe(self, observer: Observer | None) -> None:
        """Show each region, perhaps more than once, when all before it have been launched."""
        self._launcher.observer = observer

    def held_up(self) -> list[Recipe]:
        """The recipes of the launches that a failure keeps in the queue."""
        self.catch_up()
        waiting = (each for each in self._queue.launches.copy() if not each.is_started)
        return [each.recipe for each in waiting if each.recipe is not None]


untrace_members(Runtime)
runtime = Runtime()
