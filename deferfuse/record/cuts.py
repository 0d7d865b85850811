"""The one place where regions end."""

import sys
from collections.abc import Callable
from functools import partial

from deferfuse.compat.untraced import untraced
from deferfuse.graph.cuts import FIRST_CHECKPOINT, Cue, Reason
from deferfuse.graph.region import WORD
from deferfuse.record import loops
from deferfuse.record.loops import LAUNCH_WORTH, LONGEST_PERIOD, LONGEST_REGION, PATIENT_LENGTH
from deferfuse.record.tape import Tape
from deferfuse.runtime.runtime import runtime

# Pending ops keep the batches that they read alive. This many uploaded bytes end a region.
MOST_HELD_BYTES = 2**30

_CUTS_AT_ONCE = {
    # Cutting where a loop ends lets an outer loop find it in the same phase each time.
    Cue.DIVERGED: Reason.LOOP_EXIT,
    Cue.NEW_STEP: Reason.TRAINING_STEP,
    Cue.FULL: Reason.MEMORY,
}


class CutPolicy:
    """Cuts one tape: when something needs its values, and where its own cues suggest."""

    def __init__(self, tape: Tape, around: Callable[[Callable[[], None]], None] | None = None):
        """`around` is given each submission to call, by a frontend that must see it through."""
        self._tape, self._take, self._around = tape, tape.cut, around
        tape.most_held_bytes = MOST_HELD_BYTES
        self.after_strict_op = partial(runtime.submit_op, self._take)
        self._group = b""
        # Regions that followed one another and were ended by their length, or to match such a cut.
        self._history: list[bytes] = []
        self._history_end = 0
        self._step_end = -1  # the count of entries at which a cut is due

    def end_step(self) -> None:
        """Cut before the next op, upload or read. By then `zero_grad()` may have dropped the
        gradients, which would otherwise all be results of the launch."""
        recorded, pending = self._tape.counts()
        if pending:
            self._step_end = recorded
            self._tape.follow(b"", 0)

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
        wait = reason.waits if wait is None else wait
        reason, self._step_end = Reason.OPTIMIZER_STEP if self._is_due() else reason, -1
        if self._around is None:
            runtime.submit(self._take, reason, wait)
        else:
            self._around(partial(runtime.submit, self._take, reason, True))

    def cut_at(self, place: int, reason: Reason, wait: bool | None = None) -> None:
        """For another thread: end the region where the tape had recorded `place` entries."""
        take: Callable[..., bool] = self._take
        wait = reason.waits if wait is None else wait
        runtime.submit(lambda *arguments: take(*arguments, place), reason, wait)

    @untraced
    def hand_over(self, place: int) -> None:
        """Another tape calls this before an op on values that are pending here, up to `place`."""
        self.cut_at(place, Reason.THREAD)

    @untraced
    def cut_and_check(self, reason: Reason = Reason.DEBUG) -> None:
        runtime.submit_and_check(self._take, reason)

    @untraced
    def answer(self, cue: int, graph: int, in_autograd: bool) -> None:
        """The tape calls this before an op, which is the compiled `graph` unless that is -1."""
        with runtime.uninterrupted():
            if self.cut_if_due():
                return
            if graph >= 0 and (reason := self._before_graph(graph, in_autograd)) is not None:
                self.cut(reason)
            elif cue == Cue.CHECKPOINT:
                self._examine()
            elif cue == Cue.ARRIVED and self._group:
                self._cut_and_expect(Reason.REPEAT, self._group)
            elif cue == Cue.ARRIVED:
                self._cut_long(Reason.REPEAT)
            elif cue != Cue.BUNDLE:
                self.cut(_CUTS_AT_ONCE[Cue(cue)])

    def _cut_and_expect(self, reason: Reason, tokens: bytes) -> None:
        self.cut(reason)
        self._tape.follow(tokens, FIRST_CHECKPOINT)

    def _before_graph(self, graph: int, in_autograd: bool) -> Reason | None:
        graphs, ops, weight = self._tape.bundles()
        # Under autograd, a graph that comes again is likely a layer of a step that ends by itself.
        fullness = ops / PATIENT_LENGTH if in_autograd else weight / LAUNCH_WORTH
        if loops.closes_round(graph, graphs, fullness):
            return Reason.REPEAT
        return Reason.LENGTH if ops >= LONGEST_REGION else None

    def _examine(self) -> None:
        tokens = self._tape.tokens()
        count = len(tokens) // WORD
        # Another thread may have cut the region since the cue.
        if count < FIRST_CHECKPOINT:
            return
        decision = loops.decide(tokens, lambda: self._tape.peek([])[0])
        self._group = decision.group
        if decision.lead:
            self._tape.follow(decision.lead, FIRST_CHECKPOINT)
        elif decision.group:
            self._cut_and_expect(Reason.REPEAT, decision.group)
        elif count >= LONGEST_REGION:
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
