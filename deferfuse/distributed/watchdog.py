"""Follows launched collectives until they land, and ends a process that would wait for ever."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torch.distributed import DistBackendError

from deferfuse.backends.pjrt.buffers import Buffer, DeviceError
from deferfuse.distributed.link import LEFT, Link, Ranks
from deferfuse.distributed.world import end_process

_TICK_SECONDS = 0.2
# How long a collective may still take once one of its ranks has gone. One that left in good order
# may have done its share.
_AFTER_DEATH_SECONDS, _AFTER_LEAVING_SECONDS = 3.0, 30.0
# The time that the program gets to raise the error by itself.
_LAST_SECONDS = 2.0


class Flight(NamedTuple):
    serial: int  # of its first collective
    name: str
    ranks: Ranks
    seconds: float
    flags: Buffer


class Flights:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.broken: dict[Ranks, str] = {}  # a transport that has failed stays so
        self.unreported: str | None = None
        self._flights: deque[Flight] = deque()
        self._since = 0.0  # when the oldest flight became the oldest
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="deferfuse-watchdog", daemon=True).start()

    def add(self, flight: Flight) -> None:
        with self._lock:
            self._poll()
            if not self._flights:
                self._since = time.monotonic()
            self._flights.append(flight)

    def _poll(self) -> None:
        while self._flights and self._flights[0].flags.is_ready():
            flight = self._flights.popleft()
            self._since = time.monotonic()
            try:
                flight.flags.block_until_ready()
            except DeviceError as error:
                self._break(flight, self.cause(flight.ranks) or f"the device said: {error}")

    def cause(self, ranks: Ranks) -> str | None:
        """After a failure, the coordinator's news may take a moment."""
        with self.link.changed:
            return self.link.changed.wait_for(lambda: self.link.loss(ranks), _LAST_SECONDS)

    def _break(self, flight: Flight, cause: str) -> None:
        if flight.ranks not in self.broken:
            message = f"tpu_dist: {flight.name} failed, because {cause.rstrip('.')}."
            self.broken[flight.ranks] = self.unreported = message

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

    def has_landed(self, serial: float) -> bool:
        with self._lock:
            self._poll()
            return not self._flights or self._flights[0].serial > serial

    def settle(self, seconds: float, serial: float = float("inf")) -> bool:
        """Wait until the flights up to `serial` have landed, or are known to be stuck."""
        return _poll_until(lambda: self.has_landed(serial) or self._is_stuck(), seconds) and (
            self.has_landed(serial)
        )

    def _is_stuck(self) -> bool:
        with self._lock:
            return bool(self._flights) and self._flights[0].ranks in self.broken

    def _overdue(self, flight: Flight) -> str | None:
        now = time.monotonic()
        for rank, (how, when) in dict(self.link.gone).items():
            grace = _AFTER_LEAVING_SECONDS if how == LEFT else _AFTER_DEATH_SECONDS
            is_peer = rank in flight.ranks and rank != self.link.rank
            if is_peer and now - max(when, self._since) > min(grace, flight.seconds / 2):
                return self.link.loss(flight.ranks)
        if now - self._since > flight.seconds:
            return self.link.loss(flight.ranks) or (
                f"it timed out: not all of {self.link.named(flight.ranks)} "
                f"joined it within {flight.seconds:g} s"
            )
        return None

    def _watch(self) -> None:
        while not self._closed.is_set() or self._flights:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._poll()
                flight = self._flights[0] if self._flights else None
                if flight is None or (cause := self._overdue(flight)) is None:
                    continue
                self._break(flight, cause)
            time.sleep(_LAST_SECONDS)
            if not flight.flags.is_ready():
                end_process(f"{self.broken[flight.ranks]} The device is stuck, so this rank ends.")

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
