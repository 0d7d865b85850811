"""Each thread records on a tape of its own, so that its regions do not depend on the others."""

import time
from typing import Any

import torch

from deferfuse.frontends.device.tape import tape
from deferfuse.graph.cuts import Reason
from deferfuse.record import native
from deferfuse.record.cuts import CutPolicy
from deferfuse.runtime.runtime import runtime

# A thread that records nothing for this many polls is taken to be idle. A poll needs the GIL and
# the queue, so unlike a span of time it stretches while that thread is waiting for them too.
_MOST_POLLS = 256
_POLL_SECONDS = 2e-4


class ThreadCuts(CutPolicy):
    """The cuts of one thread's tape. A later thread takes both over."""

    def __init__(self, tape: Any) -> None:
        super().__init__(tape)
        self.tape = tape
        tape.after_strict_op, tape.after_debug_op = self.after_strict_op, self.cut_and_check
        self.ends_own_regions, self.patience = False, _MOST_POLLS
        _every_thread.append(self)

    def take_over(self) -> None:
        """What the last thread left would make the new one's first region unlike any other."""
        self.ends_own_regions, self.patience = False, _MOST_POLLS
        if self.tape.counts()[1]:
            self.cut_at(self.tape.counts()[0], Reason.THREAD)
        # Its values stay failed. Only the loss of an update must still be told to someone.
        if self.tape.has_open_checks:
            runtime.confirm(self.inbox)
            self.tape.has_open_checks = False
        if not self.inbox.is_urgent:
            self.inbox.take()

    def take_orphaned_faults(self) -> None:
        """A thread that has ended cannot be told that its updates were lost."""
        for other in _every_thread:
            if (
                other.inbox.is_urgent
                and not other.tape.is_claimed
                and (fault := other.inbox.take())
            ):
                self.inbox.put(fault, is_urgent=True)

    def cut(self, reason: Reason, wait: bool | None = None) -> None:
        self.ends_own_regions |= reason is not Reason.THREAD
        super().cut(reason, wait)

    def cut_for(self, place: int, reason: Reason, wait: bool | None = None) -> None:
        """Have the first `place` entries launched. A thread's own region is better left whole."""
        if self is own_cuts():
            self.cut(reason, wait)
        else:
            self.cut_at(place, reason, wait)

    def let_finish(self, place: int) -> None:
        """Give a busy thread the time to cut at `place` or later, where it always does."""
        seen, polls = place, 0
        while self.ends_own_regions and self.tape.is_claimed:
            runtime.flush()
            recorded, pending = self.tape.counts()
            if recorded - pending >= place:
                return
            seen, polls = recorded, polls + 1 if recorded == seen else 0
            if polls >= self.patience:
                # So a thread that is idle each time, or waits for the caller, soon costs nothing.
                self.patience //= 2
                return
            time.sleep(_POLL_SECONDS)


_every_thread: list[ThreadCuts] = []


def own_cuts() -> ThreadCuts:
    """Those of this thread, or in a backward pass those of the thread that started it."""
    cuts: ThreadCuts = native.shim.own_tape().frontend.cuts
    return cuts


def cut_writer_of(tensor: torch.Tensor, reason: Reason) -> None:
    writer, place = tape.writer_of(tensor)
    if writer is not None:
        writer.frontend.cuts.cut_for(place, reason)


def cut_every_thread(reason: Reason) -> None:
    """Queue all that has been recorded so far."""
    own = own_cuts()
    others = [(each, each.tape.counts()) for each in _every_thread if each is not own]
    own.cut(reason)
    for other, (recorded, pending) in others:
        if pending:
            other.let_finish(recorded)
            other.cut_at(recorded, reason)


def counts() -> list[tuple[int, int]]:
    """For each tape, the entries ever recorded and those pending."""
    return [each.tape.counts() for each in _every_thread]
