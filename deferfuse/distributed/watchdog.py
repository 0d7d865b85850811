"""Follows launched collectives until they finish, and ends a process that would wait for ever."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch.distributed import DistBackendError

from deferfuse.distributed.link import LEFT, Link, Ranks

_TICK_SECONDS = 0.2
# How long a collective may still take once one of its ranks has gone. One that left in good order
# may have done its share.
_AFTER_DEATH_SECONDS, _AFTER_LEAVING_SECONDS = 3.0, 30.0
# The time that the program gets to raise the error by itself.
_LAST_SECONDS = 2.0


def end_process(message: str) -> NoReturn:
    """For when the device waits for a rank that will not come: nothing can interrupt that."""
    try:
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


class Launched(NamedTuple):
    serial: int  # of its first collective
    name: str
    ranks: Ranks
    seconds: float
    flags: Any  # a buffer


class Watchdog:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.broken: dict[Ranks, str] = {}  # a transport that has failed stays so
        self.unreported: str | None = None
        self._running: deque[Launched] = deque()
        self._since = 0.0  # when the oldest launch became the oldest
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="deferfuse-watchdog", daemon=True).start()

    def add(self, launched: Launched) -> None:
        with self._lock:
            self._poll()
            if not self._running:
                self._since = time.monotonic()
            self._running.append(launched)

    def _poll(self) -> None:
        while self._running and self._running[0].flags.is_ready():
            launched = self._running.popleft()
            self._since = time.monotonic()
            try:
                launched.flags.block_until_ready()
            except RuntimeError as error:
                self._break(launched, self.cause(launched.ranks) or f"the device said: {error}")

    def cause(self, ranks: Ranks) -> str | None:
        """After a failure, the coordinator's news may take a moment."""
        with self.link.changed:
            return self.link.changed.wait_for(lambda: self.link.loss(ranks), _LAST_SECONDS)

    def _break(self, launched: Launched, cause: str) -> None:
        if launched.ranks not in self.broken:
            message = f"tpu_dist: {launched.name} failed, because {cause.rstrip('.')}."
            self.broken[launched.ranks] = self.unreported = message

    def check(self, ranks: Ranks) -> None:
        if ranks in self.broken:
            self.unreported = None
            raise DistBackendError(self.broken[ranks])

    def failure(self) -> str | None:
        """Why a value cannot be read, if a collective is to blame."""
        with self._lock:
            self._poll()
            self.unreported = None
            return next(iter(self.broken.values()), None)

    def has_finished(self, serial: float) -> bool:
        with self._lock:
            self._poll()
            return not self._running or self._running[0].serial > serial

    def settle(self, seconds: float, serial: float = float("inf")) -> bool:
        """Wait until the collectives up to `serial` have finished, or are known to be stuck."""
        return _poll_until(lambda: self.has_finished(serial) or self._is_stuck(), seconds) and (
            self.has_finished(serial)
        )

    def _is_stuck(self) -> bool:
        with self._lock:
            return bool(self._running) and self._running[0].ranks in self.broken

    def _overdue(self, launched: Launched) -> str | None:
        now = time.monotonic()
        for rank, (how, when) in dict(self.link.gone).items():
            grace = _AFTER_LEAVING_SECONDS if how == LEFT else _AFTER_DEATH_SECONDS
            is_peer = rank in launched.ranks and rank != self.link.rank
            if is_peer and now - max(when, self._since) > min(grace, launched.seconds / 2):
                return self.link.loss(launched.ranks)
        if now - self._since > launched.seconds:
            return self.link.loss(launched.ranks) or (
                f"it timed out: not all of {self.link.named(launched.ranks)} "
                f"joined it within {launched.seconds:g} s"
            )
        return None

    def _watch(self) -> None:
        while not self._closed.is_set() or self._running:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._poll()
                launched = self._running[0] if self._running else None
                if launched is None or (cause := self._overdue(launched)) is None:
                    continue
                self._break(launched, cause)
            time.sleep(_LAST_SECONDS)
            if not launched.flags.is_ready():
                end_process(
                    f"{self.broken[launched.ranks]} The device is stuck, so this rank ends."
                )

    def close(self) -> None:
        self._closed.set()


def _poll_until(holds: Callable[[], bool], seconds: float) -> bool:
    """PjRt's own wait has no deadline."""
    start = time.monotonic()
    while not holds():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 10, 5e-5), 0.02))
    return True
