"""The one piece of code that hands work to the device."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile

import numpy as np

from deferfuse import spans
from deferfuse.backends.base import Backend
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError
from deferfuse.counters import counters
from deferfuse.graph.region import FIRST_INPUT, ID_BLOCK, Region
from deferfuse.runtime.compiling.building import Compiled
from deferfuse.runtime.compiling.pool import Pool
from deferfuse.runtime.faults import Fault, Inbox
from deferfuse.runtime.launch_spans import launch_span
from deferfuse.runtime.launches import Guess, Launch
from deferfuse.runtime.meter import NOTHING, Footprint
from deferfuse.runtime.plans import line_text
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.values import ValueTable

# The launches of many ops that the device may have yet to finish.
_MOST_IN_FLIGHT = 2
# Collectives cut a step into many. So more may be, while they take at most this share of memory.
_MOST_AMONG_COLLECTIVES, _SHARE_IN_FLIGHT = 16, 1 / 16
# Asking about memory costs as much as a small launch.
_LARGE_BYTES = 2**24
_MOST_SPARE_BYTES = 2**31
# A guess takes its memory early, and must leave some for what the program does until its cut.
_ROOM_TO_GUESS = 1.25

Observer = Callable[[Region, Recipe], None]
Wait = Callable[[], object]


class MissingInput(Exception):
    """An input of the launch has failed, or so has a launch that its updates were to follow."""


class Launcher:
    """One thread at a time uses it. Rather than wait for a launch, a method returns the wait."""

    def __init__(self, values: ValueTable, pool: Pool) -> None:
        self.observer: Observer | None = None
        self.in_flight: deque[tuple[int, Buffer]] = deque()  # flags, by the launch's position
        self.passed = 0  # the device is known to be done with every region before this id
        self._values, self._pool = values, pool
        self._sound = 0  # every value below this id is known to be complete, or to have failed
        self._may_have_failed = False  # since then, a launch that may fail late has been started
        self._promised = 0  # since then, the bytes of large launches that may not have them yet
        self._has_collectives, self._extra_bytes = False, 0  # of launches beyond the usual few
        self._ahead: Guess | None = None  # that has been started, and holds memory
        self._ahead_flags: list[Buffer] = []  # of the last one, which no value may be waiting for
        self.use(Backend())  # until the platform is open

    def use(self, backend: Backend) -> None:
        self._backend, self._is_short = backend, backend.is_short_of_memory

    def start(self, launch: Launch) -> Wait | None:
        """Start a launch that is prepared, unless that would be too early."""
        region, recipe, compiled, values = (
            launch.region,
            launch.recipe,
            launch.compiled,
            self._values,
        )
        # An observer is to see what a launch ahead would have found.
        if region.dropped and not (self.observer and compiled):
            values.release(region.dropped)
        if region.loans:
            values.borrow(region)
        if compiled is None or recipe is None:
            self.drop_guess()
            launch.is_started = True
            return None
        table, first = values.buffers, region.first
        ids = region.inputs if recipe.inputs is None else recipe.inputs_of(region)
        # Strict mode comes here for each op, and for most there is nothing to see to.
        is_routine = recipe.is_routine and not (
            self._may_have_failed
            or self._is_short[0]
            or self.in_flight
            or self.observer
            or self._ahead
            or values.failed
            or values.true_shapes
            or region.overwritten
            or launch.inbox.is_urgent
        )
        # The results are there already if Ctrl-C came just after the launch.
        if first + recipe.places[0] not in table:
            if not is_routine and (wait := self._clear_way(launch, recipe, compiled, ids)):
                return wait
            results = count(first) if recipe.is_dense else map(first.__add__, recipe.places)
            if self._ahead is not None:
                made = self._ahead.results
                table.update(zip(results, [*map(made.__getitem__, range(len(made)))], strict=False))
            else:
                arguments = [*map(table.__getitem__, ids)]
                if recipe.has_vectors:
                    arguments += recipe.vectors(region.numbers + recipe.places_of(region))
                if spans.enabled:
                    with launch_span(region, recipe):
                        compiled.executable.launch(arguments, results, table)
                else:
                    compiled.executable.launch(arguments, results, table)
            counters.launches += 1
        if not is_routine:
            self.drop_guess()
            self._follow(launch, recipe, compiled)
        values.meter.launched(region, recipe.footprint)
        launch.is_started = True
        return None

    def start_ahead(self, guess: Guess) -> None:
        """Start a guess if at worst that loses time. The queue is empty."""
        recipe, compiled, values = guess.recipe, guess.compiled, self._values
        if compiled is None or not compiled.executable.has_run or self.observer or spans.enabled:
            return
        self.drop_guess()
        needs = compiled.executable.needs
        if self._backend.fails_late and not self._is_sure(recipe, compiled):
            return
        if needs >= _LARGE_BYTES and needs * _ROOM_TO_GUESS > client.free_memory():
            return
        with contextlib.suppress(DeviceError, MemoryError):
            if (arguments := values.arguments_for(recipe, guess.inputs)) is not None:
                arguments += recipe.vectors(guess.words)
                compiled.executable.launch(arguments, count(), guess.results)
                self._ahead, self._ahead_flags = guess, [guess.results[len(guess.results) - 1]]
                values.meter.expect(recipe.footprint)

    def drop_guess(self) -> None:
        if self._ahead is not None:
            guess, self._ahead = self._ahead, None
            guess.results.clear()

    def _is_small(self, recipe: Recipe, compiled: Compiled) -> bool:
        return compiled.executable.needs <= self._backend.sure_bytes and not recipe.workspace

    def _is_sure(self, recipe: Recipe, compiled: Compiled) -> bool:
        """Whether the launch cannot be refused its memory."""
        if self._is_small(recipe, compiled) and not self._is_short[0]:
            return True
        return self._backend.always_grants(compiled.executable.needs + recipe.workspace)

    def _clear_way(
        self, launch: Launch, recipe: Recipe, compiled: Compiled, inputs: Sequence[int]
    ) -> Wait | None:
        """Do all that must come before the launch, or return what to wait for first."""
        region, values, needs = launch.region, self._values, compiled.executable.needs
        if self._ahead is not launch.guess:
            self.drop_guess()
        elif self._ahead is not None:
            needs = 0
        replaces = recipe.writes and (region.consumed or region.overwritten)
        if self.in_flight and (wait := self._limit_in_flight(launch.inbox, needs)):
            return wait
        # A value must not be replaced by one that is made from a launch which may yet fail. And
        # the memory that such launches have yet to take still counts as free.
        is_tight = needs >= _LARGE_BYTES and needs + self._promised > client.free_memory()
        must_know = is_tight or (replaces and self._may_have_failed)
        if must_know and (wait := self.finish_device(launch.inbox, launch.position, region.first)):
            return wait
        if values.failed and not values.failed.keys().isdisjoint(inputs):
            raise MissingInput
        if replaces and launch.inbox.is_urgent and not launch.goes_on_after_failure:
            raise MissingInput
        if self.observer is not None:
            self.observer(region, recipe)
            values.release(region.dropped)
        if region.overwritten and recipe.is_light and not compiled.checks:
            values.release(region.overwritten)
        if needs >= _LARGE_BYTES:
            if is_tight:
                self._check_room(needs)
            self._promised += needs * self._backend.fails_late
        if recipe.program.donations and not self._is_sure(recipe, compiled):
            # No guess at the free memory is good enough where the inputs are at stake.
            self._backend.make_sure_of(needs, values.meter.used, buffers.upload)
        if recipe.padding or (values.true_shapes and values.true_shapes.keys() & inputs):
            self._pad(launch, recipe, compiled)
        return None

    def _limit_in_flight(self, inbox: Inbox, needs: int) -> Wait | None:
        while len(self.in_flight) >= _MOST_IN_FLIGHT:
            position, flags = self.in_flight[0]
            if not buffers.is_ready(flags):
                has_room = self._extra_bytes + needs <= client.total_memory() * _SHARE_IN_FLIGHT
                if (
                    self._has_collectives
                    and has_room
                    and len(self.in_flight) < _MOST_AMONG_COLLECTIVES
                ):
                    self._extra_bytes += needs
                    return None
                return partial(buffers.wait_for, [flags])
            if (error := buffers.wait_for([flags])) is not None:
                inbox.put(Fault.of(error), is_urgent=True)
            self.passed = max(self.passed, position)
            self.in_flight.popleft()
        self._extra_bytes = 0
        return None

    def _check_room(self, needs: int) -> None:
        """Refuse what plainly cannot fit, before the host's memory is overcommitted."""
        if needs > client.free_memory():
            self._backend.give_back_memory()
            if needs > (free := client.free_memory()):
                raise MemoryError(
                    f"A launch needs {needs / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free."
                )

    def _pad(self, launch: Launch, recipe: Recipe, compiled: Compiled) -> None:
        values, region = self._values, launch.region
        if self._ahead is None:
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
        """After the launch: decide whether the next one waits to see it succeed."""
        region, executable, table = launch.region, compiled.executable, self._values.buffers
        is_lone, is_sure = len(recipe.program.nodes) == 1, self._is_sure(recipe, compiled)
        if recipe.footprint is NOTHING:
            made = {place: table[region.first + place] for place in recipe.places}
            sizes = [*map(self._values.meter.sizes.get, recipe.inputs_of(region))]
            recipe.footprint = Footprint.measure(executable, sizes, made, recipe.transient)
        last = table[region.first + recipe.places[-1]]
        may_fail = self._backend.fails_late and not is_sure
        # A lone op that only makes a new value can take nothing else with it.
        stands_alone = is_lone and recipe.padding is None and (recipe.is_light or not recipe.writes)
        if region.collective is not None:
            region.collective.after_launch(region, last)
            self._has_collectives = True
        elif compiled.checks or (not stands_alone and (may_fail or not executable.has_run)):
            launch.signal = last
            if compiled.checks:
                buffers.prefetch(last)
        if launch.signal is None:
            self._may_have_failed |= may_fail
            self.in_flight.extend([(launch.position, last)] * (not is_lone))
        needs_nothing = not (recipe.program.donations or self._backend.fails_late)
        is_safe = self._is_small(recipe, compiled) or needs_nothing
        is_plain = executable.needs < _LARGE_BYTES and not (recipe.transient or recipe.eliminated)
        recipe.is_routine = stands_alone and is_safe and is_plain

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
        if recipe is not None and not recipe.is_routine:
            for place in recipe.transient:
                values.buffers.pop(region.first + place, None)
            counters.eliminated_ops += recipe.eliminated
        elif recipe is None and launch.division is not None:
            ids, promised = launch.division.ids, launch.division.promised
            for identity, value in promised.items():
                values.rename(ids[value], identity)
            # The ids of the region's own block are its results, or those of them that failed.
            own = launch.position + ID_BLOCK
            values.release([each for value, each in ids.items() if value >= 0 and each >= own])
            self._sound = min(self._sound, launch.position)
        if region.consumed or region.overwritten:
            values.release(region.consumed + region.overwritten)

    def recent(self) -> list[tuple[int, Buffer]]:
        """The buffers that the device may still be filling, by id."""
        table = self._values.buffers
        # An upload may change the table at any time, but not within one call of C code.
        fresh = list(takewhile(self._sound.__le__, reversed(table)))
        return [*zip(fresh, map(table.__getitem__, fresh), strict=True), *self.in_flight]

    def finish_device(self, inbox: Inbox, position: int, first: int = 0) -> Wait | None:
        """See what has become of all the launches so far. The next one has this `position`, and
        if it is a piece, this `first` id."""
        if not all(map(buffers.is_ready, self._ahead_flags)):
            return partial(buffers.wait_for, self._ahead_flags)
        for identity, buffer in self.recent():
            try:
                if buffer.is_deleted():
                    continue
                if not buffer.is_ready():
                    return partial(buffers.wait_for, [buffer])
                buffer.block_until_ready()
            except DeviceError as error:
                inbox.put(fault := Fault.of(error), is_urgent=True)
                if self._values.buffers.get(identity) is buffer:
                    self._values.fail(identity, fault)
        self._may_have_failed, self._promised = False, 0
        self.in_flight.clear()
        self.passed, self._sound = position, first or position
        return None
