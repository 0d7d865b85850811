"""The one piece of code that hands work to the device."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from deferfuse import spans
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.counters import counters
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.faults import Fault, Inbox
from deferfuse.runtime.launch_spans import launch_span
from deferfuse.runtime.launches import Launch
from deferfuse.runtime.meter import NOTHING, Footprint
from deferfuse.runtime.plans import line_text
from deferfuse.runtime.pool import Pool
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.values import ValueTable

# The launches of many ops that the device may have yet to finish.
_MOST_IN_FLIGHT = 2
# Asking about memory costs as much as a small launch.
_LARGE_BYTES = 2**24
_MOST_SPARE_BYTES = 2**31

Observer = Callable[[Region, Recipe], None]
Wait = Callable[[], object]


class MissingInput(Exception):
    """An input of the launch has failed, or so has a launch that its updates were to follow."""


class Launcher:
    """One thread at a time uses it. It never waits: a method returns what to wait for instead."""

    def __init__(self, values: ValueTable, pool: Pool) -> None:
        self.observer: Observer | None = None
        self.fails_late = False  # the backend's, once that is open
        self.in_flight: deque[tuple[int, Buffer]] = deque()  # flags, by the launch's position
        self.passed = 0  # the device is known to be done with every region before this id
        self._values, self._pool = values, pool
        self._sound = 0  # every value below this id is known to be complete, or to have failed
        self._reserved = 0  # the most bytes that the allocator has been seen to supply

    def start(self, launch: Launch) -> Wait | None:
        """Start a launch that is prepared, unless that would be too early."""
        region, recipe, compiled = launch.region, launch.recipe, launch.compiled
        values, table = self._values, self._values.buffers
        if region.dropped or region.loans or launch.division:
            whole = launch.division.region if launch.division else region
            values.release(whole.dropped)
            values.borrow(whole)
        if recipe is None or compiled is None:
            launch.is_started = True
            return None
        # The results are there already if Ctrl-C came just after the launch.
        if region.first + recipe.places[0] not in table:
            needs = compiled.executable.needs
            replaces = recipe.writes and bool(region.consumed or region.overwritten)
            may_wait = replaces or needs >= _LARGE_BYTES or self.in_flight
            if may_wait and (wait := self._obstacle(launch, replaces, needs)) is not None:
                return wait
            ids = region.inputs
            if recipe.inputs is not None:
                ids = tuple([ids[at] for at in recipe.inputs])
            if values.failed and not values.failed.keys().isdisjoint(ids):
                raise MissingInput
            if replaces and launch.inbox.is_urgent and not launch.goes_on_after_failure:
                raise MissingInput
            if self.observer is not None:
                self.observer(region, recipe)
            if region.overwritten and recipe.is_light:
                values.release(region.overwritten)
            if needs >= _LARGE_BYTES:
                self._check_room(needs, bool(recipe.program.donations))
            if recipe.padding or (values.true_shapes and values.true_shapes.keys() & ids):
                self._pad(launch, recipe, compiled)
            arguments = [*map(table.__getitem__, ids)]
            if recipe.has_vectors:
                arguments += recipe.vectors(region)
            results = map(region.first.__add__, recipe.places)
            if spans.enabled:
                with launch_span(region, recipe):
                    compiled.executable.launch(arguments, results, table)
            else:
                compiled.executable.launch(arguments, results, table)
            counters.launches += 1
        if recipe.footprint is NOTHING:
            made = {place: table[region.first + place] for place in recipe.places}
            recipe.footprint = Footprint.measure(compiled.executable, made, recipe.transient)
        if recipe.has_flags or recipe.padding or (recipe.writes and not recipe.is_light):
            self._follow(launch, recipe, compiled)
        values.meter.launched(region, recipe.footprint)
        launch.is_started = True
        return None

    def _obstacle(self, launch: Launch, replaces: bool, needs: int) -> Wait | None:
        in_flight = self.in_flight
        while len(in_flight) >= _MOST_IN_FLIGHT:
            position, flags = in_flight[0]
            if not buffers.is_ready(flags):
                return lambda: buffers.wait_for([flags])
            if (error := buffers.wait_for([flags])) is not None:
                launch.inbox.put(Fault.of(error), is_urgent=True)
            self.passed = max(self.passed, position)
            in_flight.popleft()
        # A value must not be replaced by one that is made from a launch which may yet fail. And
        # what such launches have yet to take still counts as free.
        if self.fails_late and (replaces or (needs >= _LARGE_BYTES and self._is_tight(needs))):
            return self.finish_device(launch.inbox, launch.position, launch.region.first)
        return None

    def _is_tight(self, needs: int) -> bool:
        busy = (buffer for _, buffer in self.recent() if not buffers.is_ready(buffer))
        return needs + sum(buffer.nbytes for buffer in busy) > client.free_memory()

    def _check_room(self, needs: int, donates: bool) -> None:
        """Refuse what plainly cannot fit, before the host's memory is overcommitted."""
        if needs > client.free_memory():
            client.backend().give_back_memory()
            if needs > (free := client.free_memory()):
                raise MemoryError(
                    f"A launch needs {needs / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free."
                )
        # That figure may be wrong, so where state is at stake the allocator itself is asked first.
        if donates and (total := self._values.meter.used + needs) > self._reserved:
            buffers.upload(np.zeros(needs, np.uint8)).block_until_ready()
            self._reserved = total

    def _pad(self, launch: Launch, recipe: Recipe, compiled: Compiled) -> None:
        values, region = self._values, launch.region
        values.refit(region, recipe, may_compile=not self._pool.forbidden)
        if recipe.padding is not None:
            shapes = recipe.padding.true_shapes.items()
            values.true_shapes.update((region.first + place, shape) for place, shape in shapes)
            if not compiled.executable.has_run:
                launch.spares = self._copy_donated(region, recipe)

    def _copy_donated(self, region: Region, recipe: Recipe) -> list[tuple[int, np.ndarray]]:
        """A kernel that XLA lacks for padded sizes fails only once it runs, and then the exact
        executable needs the inputs."""
        inputs = list(recipe.program.inputs.items())
        donated = [inputs[position] for position in recipe.program.donations]
        if sum(kind.nbytes for _, kind in donated) > _MOST_SPARE_BYTES:
            return []
        ids = (region.inputs[FIRST_INPUT - operand] for operand, _ in donated)
        return [(each, buffers.download(self._values.buffers[each]).copy()) for each in ids]

    def _follow(self, launch: Launch, recipe: Recipe, compiled: Compiled) -> None:
        """Decide whether the next launch waits to see this one succeed."""
        region = launch.region
        last = self._values.buffers[region.first + recipe.places[-1]]
        is_new = not compiled.executable.has_run and not region.collective
        # A lone op that only makes a new value can take nothing else with it.
        is_more = len(recipe.program.nodes) > 1 or (recipe.writes and not recipe.is_light)
        if region.collective is not None:
            region.collective.after_launch(region, last)
        if compiled.checks or is_new or (self.fails_late and is_more and not region.collective):
            launch.signal = last
            if compiled.checks:
                buffers.prefetch(last)
        elif len(recipe.program.nodes) > 1:
            self.in_flight.append((launch.position, last))

    def failed_checks(self, launch: Launch) -> dict[int, Fault]:
        """By node, for a launch whose signal is ready. It raises if the launch itself failed."""
        recipe, compiled, signal = launch.recipe, launch.compiled, launch.signal
        assert recipe is not None and compiled is not None and signal is not None
        signal.block_until_ready()
        compiled.executable.has_run = True
        faults: dict[int, Fault] = {}
        for index in np.flatnonzero(buffers.download(signal)) if compiled.checks else ():
            check = compiled.checks[index]
            node = recipe.program.nodes[check.node]
            line = line_text(launch.region.lines[node.first_line])
            faults.setdefault(check.node, Fault.of_check(check, node, line))
        return faults

    def finish(self, launch: Launch) -> None:
        """Free what only the launch needed. After Ctrl-C this may be repeated."""
        region, recipe, values = launch.region, launch.recipe, self._values
        if (division := launch.division) is not None and launch.piece is None:
            for identity, value in division.promised.items():
                values.rename(division.ids[value], identity)
            made = {each for value, each in division.ids.items() if value >= 0}
            values.release(made - division.promised.keys() - values.failed.keys())
            self._sound = min(self._sound, launch.position)
        if region.consumed or region.overwritten:
            values.release(region.consumed + region.overwritten)
        if recipe is not None and (recipe.transient or recipe.eliminated):
            for place in recipe.transient:
                values.buffers.pop(region.first + place, None)
            counters.eliminated_ops += recipe.eliminated

    def recent(self) -> list[tuple[int, Buffer]]:
        """The buffers that the device may still be filling, by id."""
        recent, table = list(self.in_flight), self._values.buffers
        # An upload may change the table at any time, but not within one call of C code.
        fresh = list(takewhile(self._sound.__le__, reversed(table)))
        return recent + [(identity, table[identity]) for identity in fresh]

    def finish_device(self, inbox: Inbox, position: int, first: int = 0) -> Wait | None:
        """See what has become of all the launches so far. The next one has this `position`, and
        if it is a piece, this `first` id."""
        recent = self.recent()
        if busy := [buffer for _, buffer in recent if not buffers.is_ready(buffer)]:
            return lambda: buffers.wait_for(busy)
        for identity, buffer in recent:
            if (error := buffers.wait_for([buffer])) is not None:
                inbox.put(fault := Fault.of(error), is_urgent=True)
                if self._values.buffers.get(identity) is buffer:
                    self._values.fail(identity, fault)
        self.in_flight.clear()
        self.passed, self._sound = position, first or position
        return None
