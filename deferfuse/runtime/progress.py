"""How far the device has come through the launch queue, for events."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.runtime.launcher import MOST_IN_FLIGHT, launcher, wait_for
from deferfuse.runtime.recipes import ID_BLOCK
from deferfuse.runtime.tape import Tape


class Mark(Protocol):
    """A place in a tape's stream of ops."""

    timed: bool
    reached: float  # when the device was seen to pass it, or negative

    @property
    def region(self) -> int:
        """The first id of the last region before it, or negative until that is cut."""


_watched: set[Mark] = set()


def is_ready(buffer: Buffer) -> bool:
    return buffer.is_deleted() or buffer.is_ready()


def _unfinished(mark: Mark) -> list[Buffer]:
    """The buffers to wait for, newest first. The mark's region has been launched."""
    if mark.region < launcher.passed or not mark.region:
        return []
    recent, end = sorted(launcher.recent(), key=lambda pair: -pair[0]), mark.region + ID_BLOCK
    busy = [(identity, buffer) for identity, buffer in recent if not is_ready(buffer)]
    unfinished = [buffer for identity, buffer in busy if identity < end]
    if any(mark.region <= identity < end for identity, _ in recent):
        return unfinished
    # Its results have been donated or dropped, so only a later launch can show that it is done.
    return [buffer for identity, buffer in busy if identity >= end][-1:] + unfinished


def _reach(mark: Mark) -> None:
    """Note the time, also on earlier marks whose threads have not woken yet."""
    now = time.perf_counter()
    for each in (*_watched.copy(), mark):
        if each.region <= mark.region and each.reached < 0:
            each.reached = now


def _watch(mark: Mark, unfinished: list[Buffer]) -> None:
    """PjRt has no timestamps, and forgets a buffer once it is donated, so a thread waits now."""

    def wait() -> None:
        wait_for(unfinished)
        _reach(mark)
        _watched.remove(mark)

    if mark not in _watched:
        _watched.add(mark)
        threading.Thread(target=wait, name="deferfuse-event").start()


def _is_queued(mark: Mark) -> bool:
    return bool(launcher.queue) and launcher.queue[0].first <= mark.region


def _launch_through(tape: Tape, mark: Mark) -> None:
    if mark.region < 0:
        launcher.materialize(tape, "event")
    elif _is_queued(mark):
        launcher.advance()


def _look(mark: Mark) -> None:
    if unfinished := _unfinished(mark):
        _watch(mark, unfinished)
    else:
        _reach(mark)


def start_timing(tape: Tape, mark: Mark) -> None:
    """A time can be taken only between launches, so this ends the region."""
    with launcher.lock:
        _launch_through(tape, mark)
        mark.timed = True
        _look(mark)


def _has_room() -> bool:
    """Whether one more launch would not make the host wait for the oldest."""
    return sum(not is_ready(flags) for _, flags in launcher.in_flight) < MOST_IN_FLIGHT


def _try_to_launch_all() -> bool:
    while launcher.queue:
        if launcher.is_compiling() or not _has_room():
            return False
        head = launcher.queue[0]
        launcher.advance(wait=False)
        if launcher.queue and launcher.queue[0] is head:
            launcher.advance()  # it has failed, and whoever polls must hear of that
    return True


@contextmanager
def _lock_if_free() -> Iterator[bool]:
    """Another thread may hold the lock for as long as its read takes."""
    held = launcher.lock.acquire(blocking=False)
    try:
        yield held
    finally:
        if held:
            launcher.lock.release()


def try_to_launch_all() -> bool:
    """Launch as much of the queue as needs no wait, and say whether that was all."""
    with _lock_if_free() as held:
        return held and _try_to_launch_all()


def has_reached(tape: Tape, mark: Mark) -> bool:
    """Start what comes before the mark, and say whether it is done, without waiting."""
    with _lock_if_free() as held:
        if held and mark.reached < 0:
            if mark.region < 0 and _try_to_launch_all() and _has_room():
                launcher.materialize(tape, "event", wait=False)
            if mark.region >= 0 and _is_queued(mark):
                _try_to_launch_all()
            if mark.region >= 0 and not _is_queued(mark):
                _look(mark)
    return mark.reached >= 0


def wait(tape: Tape, mark: Mark) -> None:
    """Wait for what comes before the mark, and for nothing later."""
    if mark.reached < 0:
        with launcher.lock:
            _launch_through(tape, mark)
            unfinished = _unfinished(mark)
        wait_for(unfinished)
        _reach(mark)
