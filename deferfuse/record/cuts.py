"""The one place where regions end."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from deferfuse.backends.pjrt import client
from deferfuse.compat.untraced import untraced
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.cuts import FIRST_CHECKPOINT, Cue, Reason
from deferfuse.graph.region import WORD
from deferfuse.record import loops
from deferfuse.record.loops import LAUNCH_WORTH, LONGEST_PERIOD, LONGEST_REGION, PATIENT_LENGTH
from deferfuse.record.tape import Tape
from deferfuse.runtime.ahead.forecast import Forecast
from deferfuse.runtime.faults import Fault, Inbox
from deferfuse.runtime.journal import journal
from deferfuse.runtime.runtime import TakeRegion, runtime

# Pending ops keep the batches that they read alive. This many uploaded bytes end a region.
MOST_HELD_BYTES = 2**30
# A forward and backward pass that makes this much is launched apart from the optimizer's step.
LARGE_STEP_BYTES = 2**25
# A cut before the backward pass makes a buffer of each saved tensor, which beyond this is too dear.
_MOST_EARLY_BYTES = 2**32
_LEFTOVER_BYTES, _FEW_TENSORS = 256, 4

_CUTS_AT_ONCE = {
    # Cutting where a loop ends lets an outer loop find it in the same phase each time.
    Cue.DIVERGED: Reason.LOOP_EXIT,
    Cue.NEW_STEP: Reason.TRAINING_STEP,
    Cue.FULL: Reason.MEMORY,
}
_LAUNCHED_AT_ONCE = Reason.STRICT, Reason.COLLECTIVE


class CutPolicy:
    """Cuts one tape: when something needs its values, and where its own cues suggest."""

    def __init__(self, tape: Tape, around: Callable[[Callable[[], object]], None] | None = None):
        """`around` is given each submission to call, by a frontend that must see it through."""
        self._tape, self._take, self._around = tape, tape.cut, around
        tape.most_held_bytes = MOST_HELD_BYTES
        self.inbox = Inbox()
        # A block's launch reads the user's memory, which may change until the cut.
        self._forecast = Forecast() if around is None else None
        # A guess starts at its batch's upload, unless last time something came before the first op:
        # `zero_grad()`, whose memory the guess should not come on top of, or a stopwatch's sync.
        self._guesses_at_upload = self._has_uploaded = self._has_paused = False
        self.fuses_collectives = False
        self.trusts_indices = False  # its ops are recorded without their checks
        self.after_strict_op = partial(runtime.submit, self._take, self.inbox, Reason.STRICT)
        # The line of the first check that is left to the device, unless a read has waited for it.
        self._open_check: str | None = None
        self._examining = threading.RLock()  # keeps another thread from cutting meanwhile
        self._group = self._round = b""
        # Regions that followed one another and were ended by their length, or to match such a cut.
        self._history: list[bytes] = []
        self._history_end = 0
        self._step_end = -1  # the count of entries at which a cut is due
        self._leftovers_end = -1

    def end_step(self) -> None:
        """Cut before the next op, upload or read. By then `zero_grad()` may have dropped the
        gradients, which would otherwise all be results of the launch."""
        recorded, pending = self._tape.counts()
        if pending:
            self._step_end = recorded
            self._tape.follow(b"", 0)

    def before_upload(self, size: int) -> None:
        """A batch begins a step. If the pending ops leave only bookkeeping, such as a logged loss,
        they are launched apart, or the whole step would be compiled with them and without."""
        self.cut_if_due()
        self._tape.hold(size)
        recorded, pending = self._tape.counts()
        self._tape.upload_count += pending > 0
        if pending and self._tape.keeps_at_most(_LEFTOVER_BYTES):
            self._tape.has_leftovers, self._leftovers_end = True, recorded

    def after_upload(self, identity: int, shape: Sizes) -> None:
        if self._forecast is not None:
            self._forecast.note_upload(identity, shape)
            self._has_uploaded = True
            is_early = self._tape.cues_next_op and not self._guesses_at_upload
            if self._forecast.is_waiting and not is_early:
                runtime.launch_ahead(self._forecast, self._tape.collect)

    def _submit(self, take: TakeRegion, reason: Reason, wait: bool) -> None:
        self._has_paused |= self._has_uploaded and self._tape.cues_next_op
        self._has_uploaded = False
        runtime.submit(take, self.inbox, reason, wait, forecast := self._forecast)
        # The program may be at its end, so no guess is made until its next op or upload.
        self._tape.cues_next_op = forecast is not None and forecast.has_habits

    def keep_whole(self) -> None:
        """Look for no loop until the next cut, however long the region grows."""
        self._tape.follow(b"", sys.maxsize)

    def cut_if_due(self) -> bool:
        is_due = self._is_due()
        if is_due:
            self.cut(Reason.OPTIMIZER_STEP)
        return is_due

    def _is_due(self) -> bool:
        if self._step_end < 0:
            return False
        recorded, pending = self._tape.counts()
        return pending > 0 and recorded == self._step_end

    def cut(self, reason: Reason, wait: bool | None = None) -> None:
        """It raises if one of this tape's launches is known to have failed."""
        self.submit(reason, reason.waits if wait is None else wait)
        if self.inbox.is_urgent:
            self.raise_fault(at_call=reason in _LAUNCHED_AT_ONCE)
        self.inbox.give_advice()

    def submit(self, reason: Reason, wait: bool = True) -> None:
        """A cut that leaves any fault in the inbox."""
        if reason in (Reason.READ, Reason.SYNCHRONIZE):
            self._open_check = None
        reason, self._step_end = Reason.OPTIMIZER_STEP if self._is_due() else reason, -1
        if self._around is None:
            if self._round:
                self._cut_rounds_apart(reason)
            self._submit(self._take, reason, wait)
        else:
            self._around(partial(runtime.submit, self._take, self.inbox, reason))

    def _cut_rounds_apart(self, reason: Reason) -> None:
        """A loop's first and last rounds go one by one, so that no other count needs a compile."""
        with self._examining:
            tokens, (recorded, pending) = self._tape.tokens(), self._tape.counts()
            places = loops.ends_of_rounds(tokens, self._round) if tokens != self._group else []
            self._round *= reason is Reason.REPEAT
        for place in places:
            self.cut_at(recorded - pending + place, Reason.REPEAT)

    def cut_at(self, place: int, reason: Reason, wait: bool | None = None) -> None:
        """End the region where the tape had recorded `place` entries."""
        cut: Callable[..., bool] = self._take

        def take(*arguments: object) -> bool:
            with self._examining:
                return cut(*arguments, place)

        self._submit(take, reason, reason.waits if wait is None else wait)

    def raise_fault(self, otherwise: Fault | None = None, at_call: bool = False) -> NoReturn:
        """Raise the first fault in the inbox. What has been recorded since must not take effect."""
        if self.inbox.is_urgent:
            self.submit(Reason.READ)
            runtime.confirm(self.inbox)
        fault = self.inbox.take() or otherwise
        assert fault is not None
        raise fault.at_call() if at_call else fault.later()

    def _is_long(self) -> bool:
        return self._tape.seconds >= client.planning_backend().overlap_seconds

    def begin_backward(self) -> None:
        """A region with collectives is never launched ahead, so its forward pass goes apart."""
        self.wait_for_checks()
        if (
            self.fuses_collectives
            and self._is_long()
            and self._tape.made_bytes <= _MOST_EARLY_BYTES
        ):
            self.cut(Reason.FORWARD)

    def end_backward(self) -> None:
        """If a large step does not fit, that is raised before a scaler or an optimizer moves on.
        A long one is cut too, since the optimizer's part cannot be launched ahead."""
        if self._tape.made_bytes >= LARGE_STEP_BYTES:
            self.cut(Reason.BACKWARD)
            runtime.confirm(self.inbox, only_new=True)
            if self.inbox.is_urgent:
                self.raise_fault()
        elif self._forecast is not None and self._is_long():
            self.cut(Reason.BACKWARD)

    def expect_check(self, line: str, overwrites: bool) -> None:
        """The next op has a check that only the device can make. If it also overwrites a tensor,
        it gets a region of its own, so that the tensor's value is there to be kept."""
        if overwrites and self._tape.counts()[1]:
            journal.note_cut(Reason.CHECK, line)
            self.cut(Reason.CHECK)
        self._open_check = self._open_check or line

    # The shim calls these.

    @untraced
    def wait_for_checks(self) -> None:
        """Before a backward pass, a write in place or a collective, none of which is undone."""
        if not self._tape.has_open_checks:
            return
        if (line := self._open_check) is not None:
            journal.note_cut(Reason.CHECK, line)
        if self._tape.has_pending_checks:
            self.cut(Reason.CHECK)
        runtime.confirm(self.inbox)
        self._tape.has_open_checks, self._open_check = False, None
        if self.inbox.fault is not None:
            self.raise_fault()

    @untraced
    def hand_over(self, place: int) -> None:
        """Another tape calls this before an op on values that are pending here, up to `place`."""
        self.cut_at(place, Reason.THREAD)

    @untraced
    def raise_at_call(self) -> None:
        """If `after_strict_op` has returned true."""
        self.raise_fault(at_call=True)

    @untraced
    def cut_and_check(self, reason: Reason = Reason.DEBUG) -> None:
        runtime.submit(self._take, self.inbox, reason)
        runtime.synchronize(self.inbox)
        self._open_check = None
        if self.inbox.fault is not None:
            self.raise_fault(at_call=True)

    @untraced
    def answer(self, cue: int, graph: int, in_autograd: bool) -> None:
        """The tape calls this before an op, which is the compiled `graph` unless that is -1."""
        if not self.cut_if_due():
            self._cut_on(cue, graph, in_autograd)
        if self._tape.cues_next_op and self._forecast is not None:
            self._tape.cues_next_op = False
            freed = runtime.launch_ahead(self._forecast, self._tape.collect)
            self._guesses_at_upload = freed <= _FEW_TENSORS and not self._has_paused
            self._has_paused = False

    def _cut_on(self, cue: int, graph: int, in_autograd: bool) -> None:
        if graph >= 0 and (reason := self._before_graph(graph, in_autograd)) is not None:
            self.cut(reason)
        elif cue == Cue.LEFTOVERS:
            self.cut_at(self._leftovers_end, Reason.LEFTOVERS)
        elif cue == Cue.CHECKPOINT:
            self._examine()
        elif cue == Cue.ARRIVED and self._group:
            self._cut_and_expect(Reason.REPEAT, self._group)
        elif cue == Cue.ARRIVED:
            self._cut_long(Reason.REPEAT)
        elif cue in _CUTS_AT_ONCE:
            self.cut(_CUTS_AT_ONCE[Cue(cue)])

    def _cut_and_expect(self, reason: Reason, tokens: bytes) -> None:
        self.cut(reason)
        self._tape.follow(tokens, FIRST_CHECKPOINT)

    def _before_graph(self, graph: int, in_autograd: bool) -> Reason | None:
        graphs, ops, weight = self._tape.bundles()
        # Under autograd, a graph that comes again is likely a layer of a step that ends by itself.
        deepest = loops.longest_step(self._weights(), len(graphs)) * in_autograd
        fullness = ops / max(PATIENT_LENGTH, deepest) if in_autograd else weight / LAUNCH_WORTH
        if loops.closes_round(graph, graphs, fullness):
            return Reason.REPEAT
        return Reason.LENGTH if ops >= max(LONGEST_REGION, deepest) else None

    def _weights(self) -> int:
        return max(0, self._tape.input_count - self._tape.upload_count)

    def _examine(self) -> None:
        with self._examining:
            tokens = self._tape.tokens()
            count = len(tokens) // WORD
            # Another thread may have cut the region since the cue.
            if count < FIRST_CHECKPOINT:
                return
            decision = loops.decide(tokens, self._weights(), lambda: self._tape.peek([])[0])
        self._group, self._round = decision.group, decision.round or self._round
        if decision.lead:
            self._tape.follow(decision.lead, FIRST_CHECKPOINT)
        elif decision.group:
            self._cut_and_expect(Reason.REPEAT, decision.group)
        elif not decision.checkpoint:
            self._cut_long(Reason.LENGTH)
        else:
            self._tape.follow(b"", decision.checkpoint)

    def _cut_long(self, reason: Reason) -> None:
        """Cut, and if the stream has been here before, cut next where it was cut that time."""
        recorded, pending = self._tape.counts()
        if recorded - pending != self._history_end:
            self._history.clear()
        self._history_end = recorded
        self._history.append(self._tape.tokens())
        while sum(map(len, self._history[1:])) > WORD * (LONGEST_PERIOD + LONGEST_REGION):
            del self._history[0]
        self._cut_and_expect(reason, loops.continuation(self._history))
