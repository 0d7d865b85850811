"""The one ordered queue of launches. One leaves it only once it is known to be safe, so that no
error or Ctrl-C can lose it.

The launch thread works through it. A thread that needs a launch at once, or has only a quick one,
does that work itself, which is quicker than waking another.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice, takewhile
from queue import SimpleQueue

from torch.distributed import DistBackendError

from deferfuse import spans
from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import DeviceError, is_out_of_memory
from deferfuse.errors import CompileError
from deferfuse.graph.region import FLAGS
from deferfuse.ops.interpreting import Refused
from deferfuse.runtime.faults import Fault, Inbox
from deferfuse.runtime.launcher import Launcher, MissingInput, Wait
from deferfuse.runtime.launches import Collective, Guess, Launch, launches_of
from deferfuse.runtime.pieces import Division
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.recovery import Recovery
from deferfuse.runtime.scheduler import Scheduler
from deferfuse.runtime.values import ValueTable

# The regions by which the host may be ahead of their launches.
MOST_QUEUED = 8
_SECONDS_TO_CLOSE = 5


class LaunchQueue:
    def __init__(self, values: ValueTable, scheduler: Scheduler, launcher: Launcher) -> None:
        self.launches: deque[Launch] = deque()
        # Is told the position from which the device may not hold what was recorded.
        self.on_failure: Callable[[int], None] = lambda position: None
        # Held by the thread that is launching, which lets go to wait for a compile or a launch.
        self.turn = threading.RLock()
        self._values, self._scheduler, self._launcher = values, scheduler, launcher
        self._one_handshake = threading.RLock()
        # Values to free, each once the launches up to a position have left.
        self.unneeded: deque[tuple[int, Collection[int]]] = deque()
        self.is_busy = False  # the launch thread is at work, and may keep the turn for long
        self._calls: SimpleQueue[Guess | None] = SimpleQueue()
        self._readers: list[None] = []  # one for each thread to which the launch thread gives way
        self._thread: threading.Thread | None = None

    def launch_through(self, position: float, confirms: bool = False) -> None:
        """Start the launches up to a position. With `confirms`, also wait to see any of them
        succeed that may yet have to be recovered from."""
        while True:
            with self.turn:
                if (wait := self._advance(position, confirms)) is None:
                    return
            with spans.span("wait"):
                wait()

    def launch_for_read(self, position: int) -> None:
        """See the launches up to a position succeed, and leave the rest to the launch thread."""
        readers = self._readers
        try:
            readers += [None]
            self.launch_through(position, confirms=True)
        finally:
            del readers[-1:]
        if self.launches:
            self.wake()

    def launch_without_waiting(self) -> None:
        """Unless the host is too far ahead, or other ranks may be waiting for a collective."""
        queued = self.launches.copy()
        shared = [each.position for each in queued if each.is_shared]
        if due := shared + sorted({each.position for each in queued})[:-MOST_QUEUED]:
            self.launch_through(max(due))
        if not self.is_busy and all(each.is_quick for each in queued):
            self.launch_what_is_ready()
        else:
            self.wake()

    def launch_what_is_ready(self, confirms: bool = False) -> None:
        with self.turn:
            wait = self._advance(math.inf, confirms)
        if wait is not None:
            self.wake()

    def wake(self, guess: Guess | None = None) -> None:
        """Have the launch thread start what is queued, and then the guess."""
        self._calls.put(guess)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="deferfuse-launch")
            self._thread.daemon = True
            with contextlib.suppress(RuntimeError):  # the interpreter is ending
                self._thread.start()

    def close(self) -> bool:
        """Take the turn for good. Python ends a daemon thread wherever it next wants the GIL, which
        inside ATen aborts the process, so the launch thread must be at rest."""
        self._readers.append(None)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self.is_busy and time.monotonic() < deadline:
            time.sleep(0.002)
        return self.turn.acquire(timeout=_SECONDS_TO_CLOSE)

    def poll(self) -> None:
        """Launch what is ready, and raise any error that holds up the queue."""
        for launch in islice(self.launches.copy(), 1):
            if launch.has_stalled:
                self.launch_through(launch.position)
        self.launch_what_is_ready()

    def free_unneeded(self) -> None:
        """The caller has the turn."""
        launches, unneeded = self.launches, self.unneeded
        while unneeded and not (launches and launches[0].position <= unneeded[0][0]):
            self._values.release(unneeded[0][1])
            unneeded.popleft()

    def retire_finished(self) -> None:
        """Take a launch that the device has finished off the queue. The caller has the turn."""
        signal = self.launches[0].signal if len(self.launches) == 1 else None
        if signal is not None and signal.is_ready():
            self.launch_what_is_ready(confirms=True)

    def _serve(self) -> None:
        while True:
            guess = self._calls.get()
            self.is_busy = True
            # An error that stays in the queue is for the next thread that waits.
            with contextlib.suppress(Exception):
                self._launch_queued(guess)
            self.is_busy, guess = False, None

    def _launch_queued(self, guess: Guess | None) -> None:
        # A collective is for the thread that cut it, which waits for it in any case.
        alone = takewhile(lambda each: not each.is_shared, self.launches.copy())
        for position in dict.fromkeys([each.position for each in alone]):
            if self._readers and guess is None:
                return
            self.launch_through(position, confirms=guess is not None)
        with self.turn:
            self.free_unneeded()
            if guess is not None and guess.is_open and not self.launches:
                self._launcher.start_ahead(guess)

    def wait_for_device(self, inbox: Inbox) -> None:
        """Wait until the device has done all that has been started."""
        newest = next(self._values.ids)
        while True:
            with self.turn:
                head = self.launches[0].position if self.launches else newest
                wait = self._launcher.finish_device(inbox, head)
            if wait is None:
                return
            with spans.span("wait"):
                wait()

    def has_started(self, position: int) -> bool:
        """Whether every launch up to a position has."""
        first = islice(self.launches.copy(), 2)
        return all(each.is_started or each.position > position for each in first)

    def _advance(self, position: float, confirms: bool) -> Wait | None:
        launches, launcher = self.launches, self._launcher
        while launches and (launch := launches[0]).position <= position:
            try:
                if not launch.is_started:
                    if not launch.is_prepared or launch.awaits_ranks:
                        if (wait := self._prepare(launch)) is None:
                            continue
                        return wait
                    if self.unneeded:
                        self.free_unneeded()
                    if (wait := launcher.start(launch)) is not None:
                        return wait
                if (signal := launch.signal) is not None:
                    if not confirms and (len(launches) == 1 or launches[1].position > position):
                        return None
                    if not signal.is_ready():
                        return partial(buffers.wait_for, [signal])
                    if faults := launcher.failed_checks(launch):
                        self._recover(launch, partial(Recovery.after_failed_checks, faults=faults))
                        continue
            except (DeviceError, MemoryError, MissingInput, Refused) as error:
                self._handle(launch, error)
                continue
            launcher.finish(launch)
            # A finalizer that used the device in the meantime has done this already.
            if launches and launches[0] is launch:
                launches.popleft()
        return None

    def _prepare(self, launch: Launch) -> Wait | None:
        if (error := launch.error) is None:
            return partial(self._agree if launch.awaits_ranks else self._scheduler.prepare, launch)
        names_op = isinstance(error, CompileError) and error.node is not None
        if launch.is_shared or names_op or is_out_of_memory(error):
            self._handle(launch, error)
            return None

        def raise_and_keep() -> None:
            """No op is to blame, so the launch may succeed later."""
            launch.error, launch.has_stalled = None, True
            raise error

        return raise_and_keep

    def _agree(self, launch: Launch) -> None:
        region = launch.region
        collective: Collective = region.collective
        with self._one_handshake:
            if not launch.awaits_ranks or launch.error is not None:
                return
            try:
                if isinstance(agreed := collective.agree(region), Recipe):
                    launch.recipe = agreed
                    self._scheduler.prepare(launch)
                    if launch.error is None:
                        collective.before_launch(
                            region, partial(self.wait_for_device, launch.inbox)
                        )
                else:
                    division = Division(region, agreed[0].live, self._values.ids)
                    with self.turn:
                        self._replace(1, launches_of(division, agreed[1], launch.inbox))
                launch.awaits_ranks = False
            except Exception as error:
                launch.error = error
            except BaseException:
                launch.error = DistBackendError("tpu_dist: a collective was interrupted.")
                raise

    def _handle(self, launch: Launch, error: BaseException) -> None:
        values, recipe, region = self._values, launch.recipe, launch.region
        for identity, array in launch.spares:
            values.store(identity, buffers.upload(array))
        self._launcher.drop_guess()
        values.release([region.first + place for place in (recipe.places if recipe else ())])
        if isinstance(error, Refused):
            return self._replace(1, [launch.unprepared()])
        if isinstance(error, MissingInput):
            fault = next(filter(None, map(values.failed.get, region.inputs)), None)
        else:
            fault = Fault.of(error)
        if launch.is_shared and fault is not None:
            self._recover(launch, partial(Recovery.abandon, fault=fault))
        elif isinstance(error, MissingInput) or fault is None:
            self._recover(launch, Recovery.without_failed_inputs)
        elif isinstance(error, CompileError) and error.node is not None:
            self._recover(launch, partial(Recovery.without_node, node=error.node, fault=fault))
        elif recipe and recipe.padding and not is_out_of_memory(error):
            recipe.padding.model.refusal = f"its padded executable failed at launch: {error}"
            self._replace(1, [launch.unprepared()])
        else:
            self._recover(launch, partial(Recovery.after_device_error, fault=fault))

    def _recover(self, launch: Launch, how: Callable[[Recovery], list[Launch]]) -> None:
        own = [*takewhile(lambda each: each.position == launch.position, self.launches.copy())]
        replacements = how(Recovery(launch, own[1:], self._values))
        first, transient = launch.region.first, launch.recipe.transient if launch.recipe else ()
        self._values.release([first + place for place in (*transient, FLAGS)])
        self._replace(len(own), replacements)
        self._values.meter.recount(self._values.buffers)
        self.on_failure(launch.position)

    def _replace(self, count: int, replacements: list[Launch]) -> None:
        """Other threads look at the queue meanwhile, and must never find these missing."""
        for launch in reversed(replacements):
            self.launches.insert(count, launch)
        for _ in range(count):
            self.launches.popleft()
