"""How far the device has come through the launch queue, for events."""

import threading
import time
from typing import Protocol

from deferfuse.backends.pjrt.buffers import Buffer, is_ready, wait_for
from deferfuse.graph.region import ID_BLOCK
from deferfuse.runtime.launcher import Launcher


class Mark(Protocol):
    """A place in a tape's stream of ops."""

    timed: bool
    reached: float  # when the device was seen to pass it, or negative

    @property
    def region(self) -> int:
        """The first id of the last region before it, or negative until that is cut."""


_watched: set[Mark] = set()


def unfinished(launcher: Launcher, mark: Mark) -> list[Buffer]:
    """The buffers to wait for, newest first. The mark's region has been launched."""
    if mark.region < launcher.passed or not mark.region:
        return []
    recent, end = sorted(launcher.recent(), key=lambda pair: -pair[0]), mark.region + ID_BLOCK
    busy = [(identity, buffer) for identity, buffer in recent if not is_ready(buffer)]
    earlier = [buffer for identity, buffer in busy if identity < end]
    if any(mark.region <= identity < end for identity, _ in recent):
        return earlier
    # Its results have been donated or dropped, so only a later launch can show that it is done.
    return [buffer for identity, buffer in busy if identity >= end][-1:] + earlier


def reach(mark: Mark) -> None:
    """Note the time, also on earlier marks whose threads have not woken yet."""
    now = time.perf_counter()
    for each in (*_watched.copy(), mark):
        if each.region <= mark.region and each.reached < 0:
            each.reached = now


def _watch(mark: Mark, busy: list[Buffer]) -> None:
    """PjRt has no timestamps, and forgets a buffer once it is donated, so a thread waits now."""

    def wait() -> None:
        wait_for(busy)
        reach(mark)
        _watched.remove(mark)

    if mark not in _watched:
        _watched.add(mark)
        threading.Thread(target=wait, name="deferfuse-event").start()


def look(launcher: Launcher, mark: Mark) -> None:
    """Have the mark noted as reached, now or as soon as it is. Its region has been launched."""
    if busy := unfinished(launcher, mark):
        _watch(mark, busy)
    else:
        reach(mark)
